# @package _global_
algorithm:
  adv_estimator: grpo
actor:
  policy_loss:
    loss_mode: gspo
  clip_ratio_low: 3.0e-4
  clip_ratio_high: 4.0e-4
  loss_agg_mode: seq-mean-token-mean
