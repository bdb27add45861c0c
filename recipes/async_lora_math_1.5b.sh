#!/usr/bin/env bash
# Rank-1 LoRA on Qwen2.5-Math-1.5B, with stock vLLM servers that get their adapters through a bucket.
# Start serve_lora.sh on each server. SERVERS lists their URLs with commas between, and BUCKET is mounted on all machines.
# The authors of torchy report a mean reward of 0.152 over the first 50 updates, and 0.451 over the last.
# shellcheck source=recipes/launch.sh
source "$(dirname "$0")/launch.sh"

launch async_lora "rollout.servers=[${SERVERS:-http://127.0.0.1:8000}]" \
  "rollout.adapter_dir=${BUCKET:-/mnt/bucket}/adapters" "$@"
