actor: {strategy: megatron}
