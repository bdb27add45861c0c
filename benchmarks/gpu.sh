#!/usr/bin/env bash
# The GPU tests and the GPU benchmark, with no network, Ray or downloads. See docs/gpu.md.
#
#   benchmarks/gpu.sh                       every part, the tests first
#   benchmarks/gpu.sh vl-3b -- --profile    some parts; what follows -- goes to benchmarks/gpu.py
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1

parts=()
while (($#)) && [[ $1 != -- ]]; do parts+=("$1") && shift; done
(($#)) && shift
((${#parts[@]})) || parts=(tests slow-tests qwen3-0.6b vl-3b vl-7b math-lora trl-qwen3-0.6b trl-math-lora)

results=$(mktemp)
trap 'rm "$results"' EXIT
status=0
for part in "${parts[@]}"; do
  if [[ $part != *tests ]]; then
    timeout 570 "$python" -m benchmarks.gpu "$part" --results "$results" "$@" || { echo "FAILED $part" && status=1; }
  elif [[ " $* " == *" --tiny "* ]]; then
    TRITON_INTERPRET=1 VERL_LIKE_KERNELS=1 "$python" -m pytest -q tests/gpu/test_kernels.py
  elif [[ $part == tests ]]; then
    timeout 570 "$python" -m pytest -q --tb=short tests/gpu -m "gpu and not slow"
  else
    timeout 570 "$python" -m pytest -q --tb=short tests/gpu -m "gpu and slow" || { echo "FAILED $part" && status=1; }
  fi
done

"$python" - "$results" <<'PYTHON'
import json, sys
rows = {row["part"]: row for row in map(json.loads, open(sys.argv[1]))}
for part, row in rows.items():
    line = f"{part:16} {row['step_s']:7.1f} s a step {row['tokens_per_s']:8.0f} tokens/s ({row['device']})"
    if peer := rows.get(f"trl-{part}"):
        line += f", {peer['step_s'] / row['step_s']:.1f}x TRL without vLLM, which is no headline"
    print(line)
PYTHON
exit $status
