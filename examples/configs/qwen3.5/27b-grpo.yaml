# GRPO on Qwen3.5-27B with LoRA, in 4 bits. Fits one RTX 4090.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/qwen3.5-27b
lora_rank: 16
quantize: nf4
batch_size: 16
samples_per_prompt: 8
max_prompt_tokens: 512
max_response_tokens: 2048
