defaults: [easyr1, _self_]
model: {path: Qwen/Qwen2.5-7B-Instruct}
data: {train_files: hiyouga/math12k@train, val_files: hiyouga/math12k@test}
trainer: {experiment_name: math12k_7b}
