format_version: 1
method: sft
model: base
revision: null
tokenizer: null
random_weights: false
lora_rank: 1
lora_alpha: null
precision: auto
quantize: null
data:
- chats.jsonl
eval_data: []
eval_fraction: null
stage_shares: []
columns: []
chat_template: '{{ strftime_now(''%d %b %Y'') }}{% for m in messages %}[{{ m.role
  }}]{{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif
  %}'
overlong: drop
max_prompt_tokens: 80
max_response_tokens: 80
output: dated
steps: 3
epochs: null
batch_size: 2
eval_every: null
save_every: 1
track: []
seed: 0
optimizer: sgd
lr: 0.01
lr_schedule: constant
warmup_steps: 0
warmup_fraction: 0.0
weight_decay: 0.0
max_grad_norm: 1.0
adam_beta1: 0.9
adam_beta2: 0.999
adam_epsilon: 1.0e-08
ranks: null
memory_limit: null
pin: []
