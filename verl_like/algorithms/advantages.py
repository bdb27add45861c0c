"""Rewards -> advantages.

Every estimator gives A_t = offset + scale * G_t, where G_t is the token's return. So the batch statistics need a
few numbers from each episode, and the per-token columns can stay with the learner.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from verl_like.config.schema.algorithm import AlgorithmConfig, Estimator

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Returns:
    """An episode's total reward, and a summary of its tokens' returns."""

    reward: float
    num_tokens: int
    mean: float
    variance: float
    lowest: float
    highest: float

    @classmethod
    def summarize(cls, reward: float, returns: Floats) -> "Returns":
        if not len(returns):  # every token was rejected
            return cls(reward, 0, 0.0, 0.0, 0.0, 0.0)
        return cls(reward, len(returns), *(float(f(returns)) for f in (np.mean, np.var, np.min, np.max)))


@dataclass(frozen=True)
class GroupReturns:
    episodes: Sequence[Returns]
    greedy_reward: float = 0.0


@dataclass(frozen=True)
class Advantage:
    offset: float
    scale: float = 0.0


Advantages = list[list[Advantage]]


def token_returns(rewards: Floats, runs_on: NDArray[np.bool_], config: AlgorithmConfig) -> Floats:
    """The return of each sampled token. `runs_on[t]` is false where something that was not sampled follows t."""
    if config.adv_estimator != "reinforce_plus_plus":
        return rewards[::-1].cumsum()[::-1]
    steps = zip(rewards[::-1].tolist(), (config.gamma * runs_on[::-1]).tolist(), strict=True)
    running = itertools.accumulate(steps, lambda later, step: step[0] + step[1] * later, initial=0.0)
    return np.array(list(running)[:0:-1])


def estimate_advantages(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    return _ESTIMATORS[config.adv_estimator](groups, config)


def _centered(group: GroupReturns) -> Floats:
    rewards = np.array([episode.reward for episode in group.episodes])
    if len(rewards) == 1:
        return rewards
    # The mean of equal floats can differ from them by rounding, which GRPO's division would magnify.
    rewards -= rewards[0]
    return rewards - rewards.mean()


def _constant(values: Floats) -> list[Advantage]:
    return [Advantage(value) for value in values.tolist()]


def _grpo(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    centered = [_centered(group) for group in groups]
    if config.norm_adv_by_std_in_grpo:
        centered = [rewards / (rewards.std(ddof=1) + 1e-6) for rewards in centered]
    return [_constant(rewards) for rewards in centered]


def _rloo(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    return [_constant(rewards * len(rewards) / (len(rewards) - 1)) for rewards in map(_centered, groups)]


def _gpg(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    rewards = [episode.reward for group in groups for episode in group.episodes]
    scale = len(rewards) / max(sum(reward != 0 for reward in rewards), 1)
    return [_constant(_centered(group) * scale) for group in groups]


def _remax(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    return [[Advantage(-group.greedy_reward, 1.0)] * len(group.episodes) for group in groups]


def _reinforce_plus_plus(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    episodes = [episode for group in groups for episode in group.episodes]
    mean, scale = _whitening(groups, np.array([e.mean for e in episodes]), np.array([e.variance for e in episodes]))
    return [[Advantage(-mean * scale, scale)] * len(group.episodes) for group in groups]


def _reinforce_plus_plus_baseline(groups: Sequence[GroupReturns], config: AlgorithmConfig) -> Advantages:
    centered = [_centered(group) for group in groups]
    mean, scale = _whitening(groups, np.concatenate(centered), 0.0)
    return [_constant((rewards - mean) * scale) for rewards in centered]


def _whitening(groups: Sequence[GroupReturns], means: Floats, variances: Floats | float) -> tuple[float, float]:
    """The mean and inverse deviation over all tokens of the batch, from each episode's mean and variance."""
    lengths = np.array([episode.num_tokens for group in groups for episode in group.episodes])
    mean = float((lengths * means).sum() / max(lengths.sum(), 1))
    variance = (lengths * (variances + (means - mean) ** 2)).sum() / max(lengths.sum() - 1, 1)
    return mean, float(variance + 1e-8) ** -0.5


_ESTIMATORS: dict[Estimator, Callable[[Sequence[GroupReturns], AlgorithmConfig], Advantages]] = {
    "grpo": _grpo,
    "rloo": _rloo,
    "gpg": _gpg,
    "remax": _remax,
    "reinforce_plus_plus": _reinforce_plus_plus,
    "reinforce_plus_plus_baseline": _reinforce_plus_plus_baseline,
}
