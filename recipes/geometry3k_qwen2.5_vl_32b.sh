#!/usr/bin/env bash
# Qwen2.5-VL-32B on Geometry3k with GRPO, on 8 GPUs of 80 GB, in pure bfloat16.
# EasyR1's authors report a test accuracy of 0.50 -> 0.56.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch geometry3k model.path=Qwen/Qwen2.5-VL-32B-Instruct model.master_dtype=bfloat16 \
  rollout.tensor_model_parallel_size=8 trainer.experiment_name=geometry3k_32b "$@"
