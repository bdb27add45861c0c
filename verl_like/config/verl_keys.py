"""verl's spellings of our keys."""

PREFIX = "actor_rollout_ref."

# A name also renames every key below it. The first match wins.
RENAMED = {
    "actor.grad_clip": "actor.optim.clip_grad",
    "actor.optim.warmup_style": "actor.optim.lr_scheduler_type",
    "rollout.test_freq": "trainer.test_freq",
    "rollout.total_epochs": "trainer.total_epochs",
    "data.trust_remote_code": "model.trust_remote_code",
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward.reward_kwargs.max_resp_len": "reward_model.overlong_buffer.max_resp_len",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward_model.reward_kwargs.max_resp_len": "reward_model.overlong_buffer.max_resp_len",
}


def native_key(key: str) -> str:
    key = key.removeprefix(PREFIX)
    for theirs, ours in RENAMED.items():
        if key == theirs or key.startswith(f"{theirs}."):
            return ours + key.removeprefix(theirs)
    return key
