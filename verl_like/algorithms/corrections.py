"""Corrections for responses that another policy sampled. `log_ratios` is one episode's learner minus engine."""

import torch
from torch import Tensor

from verl_like.config.rejection import rejection_rules
from verl_like.config.schema.algorithm import RolloutCorrectionConfig


def importance_weights(log_ratios: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    over_episode = log_ratios.mean() if config.rollout_is == "geometric" else log_ratios.sum()
    exponents = log_ratios if config.rollout_is == "token" else over_episode.expand_as(log_ratios)
    return exponents.clamp(-20, 20).exp().clamp(max=config.rollout_is_threshold)


def kept_tokens(log_ratios: Tensor, config: RolloutCorrectionConfig) -> Tensor:
    x, kept = log_ratios.clamp(-20, 20), torch.ones_like(log_ratios, dtype=torch.bool)
    for rule in rejection_rules(config):
        per_token = {"k1": -x, "k2": x.square() / 2, "k3": x.expm1() - x}[rule.estimator]
        over_episode = {"seq_sum": per_token.sum(), "seq_mean": per_token.mean(), "seq_max": per_token.max()}
        value = over_episode.get(rule.scope, per_token)
        kept &= (rule.lowest <= value) & (value <= rule.highest)
    return kept
