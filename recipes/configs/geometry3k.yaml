defaults: [easyr1, _self_]
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
data:
  train_files: hiyouga/geometry3k@train
  val_files: hiyouga/geometry3k@test
  min_pixels: 262144
  max_pixels: 4194304
trainer: {experiment_name: geometry3k_7b}
