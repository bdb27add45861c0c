# @package _global_
hardware: nvidia
target:
  device: cuda
  collectives: nccl
  ray_resource: GPU
  visible_devices: [CUDA_VISIBLE_DEVICES]
  torch_build: cuda
  env:
    NCCL_DEBUG: WARN
  forwarded_env: [NCCL_*, NVTE_*, TORCH_NCCL_*, PYTORCH_*, CUDA_DEVICE_MAX_CONNECTIONS]
