#!/usr/bin/env bash
# Qwen2.5-Math-7B on DAPO-Math-17k, fully async on FSDP2, on 4 + 4 AMD GPUs.
# AMD reports 35,902 s on MI355X, and AIME 2024 from 0.0 to 0.242, with a peak of 0.262.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch async_dapo_math "$@"
