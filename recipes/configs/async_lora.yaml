# A step here is 4 updates and a new adapter, so 125 steps are the authors' 500.
model:
  path: Qwen/Qwen2.5-Math-1.5B
  lora_rank: 1
  lora_alpha: 2
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
data:
  train_files: sail/Sanity-Test-R1D-1.5B@train
  val_files: sail/Sanity-Test-R1D-1.5B@test
  max_prompt_length: 1024
  max_response_length: 3000
  filter_overlong_prompts: true
custom_reward_function:
  path: ${oc.env:RECIPES,recipes}/rewards.py
  name: finished_box
async_training: {trigger_parameter_sync_step: 4, require_batches: 1, staleness_threshold: 1, max_lag: 4}
rollout: {n: 8, max_num_seqs: 128}
actor:
  ppo_mini_batch_size: 16
  clip_ratio_c: 1.0e+9 # no dual clip
  optim: {lr: 4.0e-5, betas: [0.9, 0.95], weight_decay: 0}
trainer: {experiment_name: async_lora_1.5b, n_gpus_per_node: 1, total_training_steps: 125, save_freq: 12}
