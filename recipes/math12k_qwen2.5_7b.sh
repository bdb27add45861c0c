#!/usr/bin/env bash
# Qwen2.5-7B on Math12k with GRPO, on 8 GPUs.
# EasyR1's authors report a test accuracy of 0.75 -> 0.77.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch math12k "$@"
