"""The sums that a learner reports to the controller."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from verl_like.learner.head import Scores


@dataclass(frozen=True)
class UpdateReport:
    sums: dict[str, float]
    num_tokens: int
    """Those that were computed, and not skipped."""
    grad_norm: float


class Correction(NamedTuple):
    num_kept: int
    weight_sum: float
    num_weights: int


@dataclass(frozen=True)
class PolicyStats:
    """Sums over the tokens that the learner scored, each at its first look. Gaps are learner minus engine."""

    num_tokens: int = 0
    entropy: float = 0
    log_ratio: float = 0
    k3: float = 0
    prob_gap: float = 0
    prob_gap_squared: float = 0
    max_prob_gap: float = 0
    num_fresh_tokens: int = 0
    """Sampled by the very weights that scored them."""
    fresh_logprob_gap: float = 0
    reward_kl: float = 0
    """A sum of episodes' means."""

    @classmethod
    def of_episode(cls, scores: Scores, rollout_logprobs: Tensor, is_fresh: Tensor) -> "PolicyStats":
        log_ratios = scores.logprobs - rollout_logprobs
        prob_gaps = (scores.logprobs.exp() - rollout_logprobs.exp()).abs()
        return cls(
            num_tokens=len(prob_gaps),
            entropy=float(scores.entropies.sum()),
            log_ratio=float(log_ratios.sum()),
            k3=float((log_ratios.clamp(max=20).expm1() - log_ratios).sum()),
            prob_gap=float(prob_gaps.sum()),
            prob_gap_squared=float(prob_gaps.square().sum()),
            max_prob_gap=float(prob_gaps.max()),
            num_fresh_tokens=int(is_fresh.sum()),
            fresh_logprob_gap=float(log_ratios[is_fresh].abs().sum()),
        )

    def __add__(self, other: "PolicyStats") -> "PolicyStats":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["max_prob_gap"] = max(self.max_prob_gap, other.max_prob_gap)
        return PolicyStats(**sums)
