# SFT on rows of 131,072 tokens with Llama-3.1-8B in 4 bits. Fits one RTX4090-24GB.
# The model folders hold only configs. To train, name real models and add data and output.
method: sft
model: benchmarks/models/llama-3.1-8b
lora_rank: 32
quantize: nf4
batch_size: 1
max_prompt_tokens: 1024
max_response_tokens: 130048
