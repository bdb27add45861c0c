hardware: rocm
async_training: {staleness_threshold: 0.1, trigger_parameter_sync_step: 4, partial_rollout: true}
rollout: {name: vllm, n_gpus_per_node: 4, gpu_memory_utilization: 0.8, total_rollout_steps: 51200}
trainer: {n_gpus_per_node: 4, val_before_train: false}
