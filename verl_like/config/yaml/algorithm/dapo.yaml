# @package _global_
# Clip-higher and dynamic sampling. The length penalty depends on the task: see reward_model.overlong_buffer.
algorithm:
  adv_estimator: grpo
  filter_groups:
    enable: true
    max_num_gen_batches: 10
actor:
  clip_ratio_low: 0.2
  clip_ratio_high: 0.28
  clip_ratio_c: 10
  loss_agg_mode: token-mean
  use_kl_loss: false
