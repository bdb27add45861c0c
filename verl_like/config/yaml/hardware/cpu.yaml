# @package _global_
hardware: cpu
target:
  device: cpu
  collectives: gloo
  ray_resource: CPU
