defaults: [ppo_trainer, _self_]
