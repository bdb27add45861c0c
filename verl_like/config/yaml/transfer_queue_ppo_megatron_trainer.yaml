defaults: [ppo_megatron_trainer, _self_]
