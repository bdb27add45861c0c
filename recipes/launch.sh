# shellcheck shell=bash
# What the recipes share. PYTHON names the interpreter, and ENGINE_PYTHON one that has vLLM or SGLang.
set -euo pipefail

RECIPES=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export RECIPES DATA_DIR=${DATA_DIR:-$HOME/data}
PYTHON=${PYTHON:-python}
arguments=" $*"

# prepare FOLDER SCRIPT: has the script write the data there, unless that is done or is not needed.
prepare() {
  if [[ ! -d $1 && -z ${RAY_API_SERVER_ADDRESS:-} && $arguments != *data.train_files=* && $arguments != *" --cfg"* ]]; then
    "$PYTHON" "$2" "$1.partial"
    mv "$1.partial" "$1"
  fi
}

# launch CONFIG [key=value ...]: trains here, or as a job on the Ray cluster at RAY_API_SERVER_ADDRESS.
launch() {
  local run=(-m verl_like.main_ppo ${ENGINE_PYTHON:+"rollout.python=$ENGINE_PYTHON"} "${@:2}")
  if [[ -n ${RAY_API_SERVER_ADDRESS:-} ]]; then
    exec ray job submit --working-dir "$RECIPES/.." --runtime-env "$RECIPES/../examples/ray/runtime_env.yaml" -- \
      python "${run[@]}" "--config-name=recipes/configs/$1"
  fi
  exec "$PYTHON" "${run[@]}" "--config-name=$RECIPES/configs/$1"
}
