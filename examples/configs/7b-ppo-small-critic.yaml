# PPO on all weights of Llama-2-7B, with OPT-350M as reward model and critic. Fits 8 or 2
# A100-40GB, or one 24 GB card.
# The model folders hold only configs. To train, name real models and add data and output.
method: ppo
model: benchmarks/models/llama-2-7b
reward_model: benchmarks/models/opt-350m
batch_size: 8
samples_per_prompt: 1
max_prompt_tokens: 256
max_response_tokens: 256
