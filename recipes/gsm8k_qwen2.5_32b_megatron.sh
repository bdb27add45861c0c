#!/usr/bin/env bash
# Qwen2.5-32B on GSM8K with SGLang and Megatron, on 2 x 8 H100. dstack/ starts such a cluster.
# From miles, whose authors publish no result.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch gsm8k_megatron "$@"
