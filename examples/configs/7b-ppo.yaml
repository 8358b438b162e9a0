# PPO on all weights of Llama-2-7B, with a 7B reward model and critic. Fits 4 H100-94GB, or one
# H100-80GB or 48 GB card with --optimizer adamw8bit.
# The model folders hold only configs. To train, name real models and add data and output.
method: ppo
model: benchmarks/models/llama-2-7b
reward_model: benchmarks/models/llama-2-7b
batch_size: 192
samples_per_prompt: 1
max_prompt_tokens: 512
max_response_tokens: 1024
