# DPO on all weights of Vicuna-7B, on cards without bf16. Fits 2 RTX8000-45GB, or one 16 GB card.
# The model folders hold only configs. To train, name real models and add data and output.
method: dpo
model: benchmarks/models/vicuna-7b
optimizer: rmsprop
batch_size: 4
max_prompt_tokens: 256
max_response_tokens: 256
