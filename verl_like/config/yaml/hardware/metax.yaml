# @package _global_
# MetaX C500, with the FlagOS stack. The SDK's paths and the site's interfaces come from the image and your shell.
defaults: [nvidia_flagos, _self_]
hardware: metax
target:
  torch_build: null
  variable: null
  program: mx-smi
  env:
    VLLM_FL_PLATFORM: metax
    VLLM_FL_PREFER: vendor
    CUDA_DEVICE_MAX_CONNECTIONS: "1"
    NVTE_FLASH_ATTN: "1"
    NVTE_FUSED_ATTN: "0"
    NVTE_ALLOW_NONDETERMINISTIC_ALGO: "0"
    MACA_SMALL_PAGESIZE_ENABLE: "1"
    MCCL_PCIE_BUFFER_MODE: "0"
    MCCL_MAX_NCHANNELS: "18"
    MCCL_P2P_LEVEL: SYS
    FLAGCX_MAX_NCHANNELS: "18"
    FLAGCX_P2P_LEVEL: SYS
    FLAGCX_ENABLE_TOPO_DETECT: "TRUE"
    # Spelled as the vendor spells it.
    PYTORCH_ENABLE_SAME_RAND_CONF: multiprocessosr_count:114,maxthreads_per_multiprocessor:2048
  forwarded_env: [MCCL_*, MACA_*, CUCC_PATH, NVTE_*, PYTORCH_*, FLAGCX_*, TE_FL_*, VLLM_FL_*]
  unwanted_env: []
