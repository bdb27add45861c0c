# A real model learns small sums in a few minutes on a laptop.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: generated:addition@train
  val_files: generated:addition@test
  system_prompt: Answer briefly.
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 20
custom_reward_function:
  path: pkg://verl_like.rewards.addition
actor:
  optim:
    lr: 1.0e-5
trainer:
  experiment_name: quickstart
  total_training_steps: 12
  test_freq: 4
  log_val_generations: 3
  resume_mode: disable
