"""Estimators of the KL divergence from the reference policy, and its adaptive coefficient."""

from torch import Tensor

from verl_like.config.schema.actor import KlForm
from verl_like.config.schema.algorithm import KlControlConfig


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, form: KlForm) -> Tensor:
    log_ratio = logprobs - ref_logprobs
    match form.removesuffix("+"):
        case "kl" | "k1":
            estimate = log_ratio
        case "abs":
            estimate = log_ratio.abs()
        case "mse" | "k2":
            estimate = log_ratio.square() / 2
        case _:
            reverse = (-log_ratio).clamp(-20, 20)
            estimate = (reverse.expm1() - reverse).clamp(-10, 10)
    if not form.endswith("+"):
        return estimate
    k2 = log_ratio.square() / 2
    return estimate.detach() + (k2 - k2.detach())


def next_kl_coef(coef: float, kl: float, num_responses: int, config: KlControlConfig) -> float:
    if config.type == "fixed":
        return coef
    error = min(max(kl / config.target_kl - 1, -0.2), 0.2)
    return coef * (1 + error * num_responses / config.horizon)
