# GRPO on Qwen3.5-4B with LoRA and responses of 4,096 tokens. Fits a 12 GB card.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/qwen3.5-4b
lora_rank: 16
batch_size: 16
samples_per_prompt: 8
max_prompt_tokens: 512
max_response_tokens: 4096
