defaults: [{async_training: one_step}, _self_]
