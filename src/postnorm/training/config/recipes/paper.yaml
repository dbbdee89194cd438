# The base model of "Attention Is All You Need". docs/model.md lists where we depart from it.
format_version: 3
filter_pairs: false
augment_data: false
synthetic_fraction: 0
split_digits: false
preset: base
source_tokens: subwords
target_tokens: subwords
joint_vocabulary: true
vocab_size: 37000
dropout: 0.1
attention_dropout: 0
activation_dropout: 0
# About 25,000 source and 25,000 target tokens an update. On 8 GPUs, pass --gradient_accumulation_steps 1.
batch_tokens: 6250
gradient_accumulation_steps: 8
max_steps: 100000
optim: adamw_torch_fused
adam_beta1: 0.9
adam_beta2: 0.98
adam_epsilon: 1.0e-9
learning_rate: 0.000698771  # (512 * 4000) ** -0.5
lr_scheduler_type: inverse_sqrt
warmup_steps: 4000
label_smoothing_factor: 0.1
max_grad_norm: 0
weight_decay: 0
average_window: 0.05
patience: 0
num_beams: 4
