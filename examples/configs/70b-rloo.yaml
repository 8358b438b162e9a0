# RLOO on Llama-3.1-70B with LoRA. Fits 8, 4 or 2 H100-80GB, or one with --quantize nf4.
# The model folders hold only configs. To train, name real models and add data and output.
method: rloo
model: benchmarks/models/llama-3.1-70b
lora_rank: 16
batch_size: 64
samples_per_prompt: 4
max_prompt_tokens: 512
max_response_tokens: 512
