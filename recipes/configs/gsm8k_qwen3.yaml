model: {path: Qwen/Qwen3-0.6B}
data:
  train_files: ${oc.env:DATA_DIR,data}/gsm8k/train.parquet
  val_files: ${oc.env:DATA_DIR,data}/gsm8k/test.parquet
  train_batch_size: 64
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true
rollout: {name: vllm, n: 5, gpu_memory_utilization: 0.4, free_cache_engine: false}
actor: {ppo_mini_batch_size: 64, use_kl_loss: true, kl_loss_coef: 0.001}
trainer: {experiment_name: gsm8k_qwen3, n_gpus_per_node: 4, total_epochs: 15, test_freq: 5, save_freq: 20}
