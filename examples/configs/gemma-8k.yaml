# SFT on rows of 8,000 tokens with Gemma-2-2B in 8 bits. Fits 4 A100-40GB, or one 4 GB card.
# The model folders hold only configs. To train, name real models and add data and output.
method: sft
model: benchmarks/models/gemma-2-2b
lora_rank: 16
quantize: int8
batch_size: 4
max_prompt_tokens: 192
max_response_tokens: 8000
