defaults: [one_step_off_ppo_trainer, ppo_megatron_trainer, _self_]
