# @package _global_
hardware: cpu
target:
  device: cpu
  collectives: gloo
  ray_resource: CPU
  # oneDNN and PyTorch each keep kernels for 1,024 shapes. Packs seldom repeat one, and that would take a GiB.
  env:
    ONEDNN_PRIMITIVE_CACHE_CAPACITY: "128"
    LRU_CACHE_CAPACITY: "64"
