# @package _global_
hardware: rocm
target:
  device: cuda
  collectives: nccl # RCCL answers to this name
  ray_resource: GPU
  visible_devices: [HIP_VISIBLE_DEVICES, CUDA_VISIBLE_DEVICES]
  torch_build: hip
  env:
    HIP_FORCE_DEV_KERNARG: "1"
    HSA_NO_SCRATCH_RECLAIM: "1"
    # An index into hipBLASLt's candidates for Transformer Engine's products. If they fail, try 2, then 3.
    TE_HIPBLASLT_ALGO_SELECTION: "1"
  forwarded_env: [NCCL_*, RCCL_*, HSA_*, NVTE_*, TE_HIPBLASLT_*, PYTORCH_*, CUDA_DEVICE_MAX_CONNECTIONS]
  unwanted_env:
    [NVTE_FLASH_ATTN, NVTE_FUSED_ATTN, NVTE_UNFUSED_ATTN, TE_HIPBLASLT_TUNING_RUN_COUNT, TE_HIPBLASLT_ALGO_SAVE,
     ROCR_VISIBLE_DEVICES]
rollout:
  engine_kwargs:
    vllm: {disable_custom_all_reduce: true}
    sglang: {attention_backend: triton}
