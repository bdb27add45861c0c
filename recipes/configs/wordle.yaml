model:
  path: Qwen/Qwen3-1.7B
  lora_rank: 8
  lora_alpha: 16
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
data:
  train_files: ${oc.env:DATA_DIR,data}/wordle/train.jsonl
  val_files: ${oc.env:DATA_DIR,data}/wordle/test.jsonl
  apply_chat_template_kwargs: {enable_thinking: false}
  train_batch_size: 1
  max_prompt_length: 1024
  max_response_length: 1024
rollout:
  n: 8
  val_kwargs: {temperature: 0.6, top_p: 0.95}
  multi_turn:
    environment: ${oc.env:RECIPES,recipes}/../examples/wordle.py:Wordle
    max_assistant_turns: 10
actor:
  use_kl_loss: true
  kl_loss_coef: 0.001
  clip_ratio_c: 1.0e+9 # no dual clip
  optim: {lr: 1.0e-5, lr_warmup_steps_ratio: 0.05, lr_scheduler_type: linear, weight_decay: 0}
trainer: {experiment_name: wordle, n_gpus_per_node: 1, seed: 3407, total_training_steps: 3000, save_freq: 100}
