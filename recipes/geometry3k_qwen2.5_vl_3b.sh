#!/usr/bin/env bash
# Qwen2.5-VL-3B on Geometry3k with GRPO, on 2 GPUs.
# EasyR1's authors report a test accuracy of 0.24 -> 0.38.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch geometry3k model.path=Qwen/Qwen2.5-VL-3B-Instruct trainer.n_gpus_per_node=2 \
  trainer.experiment_name=geometry3k_3b "$@"
