defaults: [dapo_trainer, ppo_megatron_trainer, _self_]
