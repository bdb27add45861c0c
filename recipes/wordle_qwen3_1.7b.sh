#!/usr/bin/env bash
# Qwen3-1.7B learns Wordle with LoRA, on one GPU. It needs what examples/wordle.py says.
# From torchy, whose authors publish no result.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

prepare "$DATA_DIR/wordle" "$RECIPES/../examples/wordle.py"
launch wordle "$@"
