# DPO on Gemma-4-26B-A4B with LoRA. Fits one H100-80GB.
# The model folders hold only configs. To train, name real models and add data and output.
method: dpo
model: benchmarks/models/gemma-4-26b-a4b
lora_rank: 16
batch_size: 16
max_prompt_tokens: 1024
max_response_tokens: 1024
