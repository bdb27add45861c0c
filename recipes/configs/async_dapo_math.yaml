# DAPO's clips and length penalty, without its dynamic sampling.
defaults: [async_rocm, _self_]
model:
  path: Qwen/Qwen2.5-Math-7B
  override_config: {max_position_embeddings: 32768}
data:
  train_files: BytedTsinghua-SIA/DAPO-Math-17k@train
  val_files: BytedTsinghua-SIA/AIME-2024@train
  max_prompt_length: 2048
  max_response_length: 8192
  truncation: left
reward_model:
  overlong_buffer: {enable: true, len: 4096}
async_training: {require_batches: 4}
rollout:
  n: 16
  val_kwargs: {temperature: 1, top_p: 0.7}
actor:
  strategy: fsdp2
  fsdp_config: {fsdp_size: 2}
  ppo_mini_batch_size: 32
  clip_ratio_high: 0.28
  clip_ratio_c: 10
  optim: {lr_warmup_steps: 10, weight_decay: 0.1}
trainer: {experiment_name: async_dapo_math_7b, total_epochs: 10, test_freq: 10}
