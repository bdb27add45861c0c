reward_model: {reward_manager: dapo}
