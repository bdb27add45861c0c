defaults: [geometry3k, _self_]
data: {gen_batch_size: 128}
actor: {clip_ratio_high: 0.28, use_kl_loss: false}
algorithm:
  filter_groups: {enable: true, metric: score, mean_between: [0.01, 0.99], max_num_gen_batches: 20}
trainer: {experiment_name: geometry3k_7b_dapo}
