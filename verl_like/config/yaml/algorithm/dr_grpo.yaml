# @package _global_
algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false
actor:
  loss_agg_mode: seq-mean-token-sum-norm
  use_kl_loss: false
