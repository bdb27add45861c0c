"""The learning rate of each step, and its mini-batches."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from verl_like.config.schema.actor import ActorConfig, OptimConfig

T = TypeVar("T")


def learning_rate(finished_steps: int, total_steps: int, config: OptimConfig) -> float:
    warmup = config.lr_warmup_steps
    if warmup is None:
        warmup = int(config.lr_warmup_steps_ratio * total_steps)
    if finished_steps < warmup:
        return config.lr * finished_steps / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    progress = (finished_steps - warmup) / max(total_steps - warmup, 1)
    left = 1 - progress if config.lr_scheduler_type == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def mini_batches(groups: Sequence[T], config: ActorConfig, seed: Sequence[int]) -> list[list[T]]:
    """The groups of each of a step's updates, through all its epochs."""
    random, size = np.random.default_rng(seed), config.ppo_mini_batch_size
    batches = []
    for _ in range(config.ppo_epochs):
        order = [groups[i] for i in random.permutation(len(groups))] if config.shuffle else list(groups)
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    return batches
