#!/usr/bin/env bash
# Qwen2.5-VL-7B on Geometry3k with GRPO, on 8 GPUs, with float32 master weights.
# EasyR1's authors report a test accuracy of 0.37 -> 0.48.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch geometry3k "$@"
