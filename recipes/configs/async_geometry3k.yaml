defaults: [async_rocm, think_and_box, _self_]
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@test
  max_prompt_length: 1024
  max_response_length: 2048
async_training: {require_batches: 2}
rollout: {n: 4}
actor:
  strategy: megatron
  megatron: {tensor_model_parallel_size: 2, pipeline_model_parallel_size: 1}
  ppo_mini_batch_size: 128
  use_kl_loss: true
  kl_loss_coef: 0.01
trainer: {experiment_name: async_geometry3k_7b, total_epochs: 200, test_freq: 5}
target:
  env: {CUDA_DEVICE_MAX_CONNECTIONS: "1"}
