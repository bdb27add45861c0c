defaults: [fully_async_ppo_trainer, ppo_megatron_trainer, _self_]
