# GRPO on GLM-4.7-Flash with LoRA. Fits two A100-40GB.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/glm-4.7-flash
lora_rank: 16
batch_size: 16
samples_per_prompt: 8
max_prompt_tokens: 512
max_response_tokens: 2048
