# GRPO on Qwen3.5-35B-A3B with LoRA, experts included. Fits one H100.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/qwen3.5-35b-a3b
lora_rank: 16
batch_size: 16
samples_per_prompt: 8
max_prompt_tokens: 512
max_response_tokens: 2048
