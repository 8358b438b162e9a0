# GRPO on gpt-oss-20b with LoRA, from its MXFP4 checkpoint. Fits one RTX 4090.
# The model folders hold only configs. To train, name real models and add data and output.
method: grpo
model: benchmarks/models/gpt-oss-20b
lora_rank: 16
batch_size: 16
samples_per_prompt: 8
max_prompt_tokens: 512
max_response_tokens: 2048
