hardware: nvidia
model: {path: Qwen/Qwen2.5-32B-Instruct}
data:
  train_files: openai/gsm8k:main@train
  val_files: openai/gsm8k:main@test
  prompt_key: question
  # The prompt asks for a box, and the grader takes the truth from the solution's ####. Without both, all rewards are 0.
  prompt_template: '{prompt} Reason step by step, and put the final number in \boxed{}.'
  answer_key: answer
  train_batch_size: 8
  max_response_length: 512
rollout: {name: sglang, n: 8, tensor_model_parallel_size: 8, gpu_memory_utilization: 0.7, max_num_seqs: 128}
actor:
  strategy: megatron
  megatron: {tensor_model_parallel_size: 8, pipeline_model_parallel_size: 1}
  ppo_mini_batch_size: 8
  ppo_max_token_len_per_gpu: 9216
  clip_ratio_high: 0.28
  clip_ratio_c: 1.0e+9 # no dual clip
  optim: {betas: [0.9, 0.98], weight_decay: 0.1}
trainer:
  experiment_name: gsm8k_32b
  nnodes: 2
  n_gpus_per_node: 8
  total_training_steps: 20
  test_freq: 5
  save_freq: 10
target:
  env: {CUDA_DEVICE_MAX_CONNECTIONS: "1"}
