#!/usr/bin/env bash
# GRPO on raw GSM8K, with no preparation step: the built-in grader takes each truth from the solution's `####`.
# The data comes from the hub, or from train.jsonl and test.jsonl in the folder $DATA.
# Further arguments override these. On a laptop, try:
#   examples/gsm8k.sh model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train_batch_size=4 \
#     data.max_response_length=192 data.val_max_samples=32 trainer.total_training_steps=5
set -euo pipefail

train=${DATA:+$DATA/train.jsonl}
test=${DATA:+$DATA/test.jsonl}

exec "${PYTHON:-python}" -m verl_like.main_ppo \
  model.path=Qwen/Qwen2.5-0.5B-Instruct \
  "data.train_files='${train:-openai/gsm8k:main@train}'" \
  "data.val_files='${test:-openai/gsm8k:main@test}'" \
  data.prompt_key=question \
  data.answer_key=answer \
  "data.prompt_template='{prompt} Reason step by step, and put the final number in \\boxed{}.'" \
  data.train_batch_size=64 \
  data.max_response_length=512 \
  actor.use_kl_loss=true \
  trainer.experiment_name=gsm8k \
  trainer.total_epochs=1 \
  trainer.test_freq=20 \
  trainer.log_val_generations=2 \
  "$@"
