#!/usr/bin/env bash
# A stock vLLM server for async_lora_math_1.5b.sh. Further arguments go to vLLM.
# Its control calls take no key, so it listens on loopback: reach it with `ssh -L 8000:127.0.0.1:8000`.
set -euo pipefail

export VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1
exec vllm serve "${MODEL:-Qwen/Qwen2.5-Math-1.5B}" --host 127.0.0.1 --enable-lora --max-lora-rank 1 --max-loras 6 \
  --max-model-len 4096 --gpu-memory-utilization 0.85 --logprobs-mode processed_logprobs --generation-config vllm "$@"
