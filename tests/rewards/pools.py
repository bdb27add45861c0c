"""Short ways to build a pool and score a group."""

import asyncio

from verl_like.config.schema.reward import RewardConfig, RewardFunctionConfig
from verl_like.records import Prompt
from verl_like.rewards.pool import Answer, RewardPool


def make_prompt(truth="4", data_source="sums", line=1):
    return Prompt((1, 2), "What is 2 + 2?", truth, data_source, {"level": 3}, f"sums.jsonl line {line}")


def make_answers(*texts):
    return [Answer(text, "stop", 7) for text in texts]


def make_pool(function=None, *, path=None, name="compute_score", reward_kwargs=None, num_workers=1, **settings):
    function_config = RewardFunctionConfig(path=path and str(path), name=name, reward_kwargs=reward_kwargs or {})
    return RewardPool(function_config, RewardConfig(num_workers=num_workers, **settings), function)


def score(pool, *texts):
    return asyncio.run(pool.score(make_prompt(), make_answers(*texts)))


def scores(pool, *texts):
    return [reward.score for reward in score(pool, *texts)]
