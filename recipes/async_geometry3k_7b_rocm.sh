#!/usr/bin/env bash
# Qwen2.5-VL-7B on Geometry3k, fully async on Megatron, on 4 + 4 AMD GPUs.
# AMD reports 39,739 s on MI355X and a held-out accuracy of 0.0, with about 77% of replies cut off.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

# As AMD does for Transformer Engine.
unset NVTE_FLASH_ATTN NVTE_FUSED_ATTN NVTE_UNFUSED_ATTN TE_HIPBLASLT_TUNING_RUN_COUNT TE_HIPBLASLT_ALGO_SAVE
launch async_geometry3k "$@"
