defaults: [think_and_box, _self_]
data: {train_batch_size: 512, max_prompt_length: 2048, max_response_length: 2048, seed: 1}
rollout:
  name: vllm
  n: 5
  tensor_model_parallel_size: 2
  gpu_memory_utilization: 0.6
  val_kwargs: {temperature: 0.6, top_p: 0.95}
actor: {ppo_mini_batch_size: 128, clip_ratio_high: 0.3, use_kl_loss: true, kl_loss_coef: 0.01}
trainer: {n_gpus_per_node: 8, total_epochs: 15, test_freq: 5, save_freq: 5, max_actor_ckpt_to_keep: 3}
