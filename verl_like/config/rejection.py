"""verl's rejection rules, from their two comma lists."""

import functools
import math
import re
from dataclasses import dataclass

from verl_like.config.schema.algorithm import RolloutCorrectionConfig
from verl_like.errors import ConfigError

_NAME = re.compile(r"(token|seq_sum|seq_mean|seq_max)_(k[123])")


@dataclass(frozen=True)
class RejectionRule:
    scope: str
    estimator: str
    lowest: float
    highest: float


@functools.cache
def rejection_rules(config: RolloutCorrectionConfig) -> list[RejectionRule]:
    if config.rollout_rs is None:
        return []
    names, bounds = config.rollout_rs.split(","), (config.rollout_rs_threshold or "").split(",")
    if len(bounds) not in (1, len(names)):
        raise ConfigError(f"rollout_rs has {len(names)} rules, and rollout_rs_threshold {len(bounds)} bounds.")
    return [_rule(name.strip(), bound) for name, bound in zip(names, bounds * len(names), strict=False)]


def _rule(name: str, bound: str) -> RejectionRule:
    if not (parts := _NAME.fullmatch(name)):
        raise ConfigError(
            f"algorithm.rollout_correction.rollout_rs has no rule {name!r}. Join token, seq_sum, seq_mean or seq_max "
            "with _k1, _k2 or _k3."
        )
    scope, estimator = parts.groups()
    try:
        values = [float(value) for value in bound.split("_")]
        if estimator == "k1":
            low, high = values if len(values) > 1 else (1 / values[0], values[0])
            rule = RejectionRule(scope, estimator, -math.inf if scope == "seq_max" else math.log(low), math.log(high))
        else:
            (high,) = values
            rule = RejectionRule(scope, estimator, -math.inf, high)
        if rule.lowest < rule.highest and high > 0:
            return rule
    except (ValueError, ZeroDivisionError):
        pass
    form = "low_high, such as 0.5_2, or a number above 1" if estimator == "k1" else "a number above 0"
    raise ConfigError(f"algorithm.rollout_correction.rollout_rs_threshold is {bound!r} for {name}. Give {form}.")
