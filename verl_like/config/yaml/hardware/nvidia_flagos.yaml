# @package _global_
# NVIDIA GPUs with FlagCX. The other variables are read by vllm-plugin-FL and TransformerEngine-FL, if installed.
defaults: [nvidia, _self_]
hardware: nvidia_flagos
target:
  collectives: flagcx
  variable: USE_FLAGCX
  env:
    USE_FLAGCX: "1"
    USE_FLAGGEMS: "true"
    VLLM_FL_OOT_ENABLED: "1"
    VLLM_FL_FLAGOS_BLACKLIST: where_scalar_other,where_scalar_self,where_self,where_self_out,pad
    TE_FL_PREFER: flagos
    TE_FL_PREFER_VENDOR: "0"
    TE_FL_STRICT: "0"
  forwarded_env: [NCCL_*, NVTE_*, PYTORCH_*, FLAGCX_*, TE_FL_*, VLLM_FL_*, CUDA_DEVICE_MAX_CONNECTIONS]
  unwanted_env: [VLLM_FL_PLATFORM]
rollout:
  # The plugin's vLLM is run without sleep mode.
  free_cache_engine: false
