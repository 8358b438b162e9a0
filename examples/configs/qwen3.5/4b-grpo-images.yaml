# GRPO on Qwen3.5-4B with LoRA and a 1024 x 1024 picture in each prompt. Fits a 16 GB card.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/qwen3.5-4b
lora_rank: 16
batch_size: 16
samples_per_prompt: 8
max_image_tokens: 1024
max_prompt_tokens: 1280
max_response_tokens: 1024
