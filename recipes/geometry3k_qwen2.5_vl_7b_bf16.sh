#!/usr/bin/env bash
# Qwen2.5-VL-7B on Geometry3k with GRPO, on 8 GPUs, in pure bfloat16.
# EasyR1's authors report a test accuracy of 0.37 -> 0.48.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch geometry3k model.master_dtype=bfloat16 trainer.experiment_name=geometry3k_7b_bf16 "$@"
