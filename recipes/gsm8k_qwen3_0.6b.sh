#!/usr/bin/env bash
# Qwen3-0.6B on GSM8K with GRPO, on 4 NVIDIA GPUs. For FlagCX, add hardware=nvidia_flagos.
# From verl-FL, whose authors publish no accuracy.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

prepare "$DATA_DIR/gsm8k" "$RECIPES/prepare_gsm8k.py"
launch gsm8k_qwen3 "$@"
