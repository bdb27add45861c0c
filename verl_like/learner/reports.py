"""The sums that a learner reports to the controller."""

from dataclasses import dataclass, fields

from torch import Tensor

from verl_like.learner.head import Scores


@dataclass(frozen=True)
class UpdateReport:
    sums: dict[str, float]
    num_tokens: int
    """Those that were computed, and not skipped."""
    grad_norm: float


@dataclass(frozen=True)
class PolicyStats:
    """Sums over the tokens that the learner scored before it updated."""

    num_tokens: int = 0
    entropy: float = 0
    logprob_gap: float = 0
    prob_gap: float = 0
    prob_gap_squared: float = 0
    max_prob_gap: float = 0
    reward_kl: float = 0
    """A sum of episodes' means."""

    @classmethod
    def of_episode(cls, old: Scores, rollout_logprobs: Tensor, reward_kl: float) -> "PolicyStats":
        prob_gaps = (old.logprobs.exp() - rollout_logprobs.exp()).abs()
        return cls(
            num_tokens=len(prob_gaps),
            entropy=float(old.entropies.sum()),
            logprob_gap=float((old.logprobs - rollout_logprobs).abs().sum()),
            prob_gap=float(prob_gaps.sum()),
            prob_gap_squared=float(prob_gaps.square().sum()),
            max_prob_gap=float(prob_gaps.max()),
            reward_kl=reward_kl,
        )

    def __add__(self, other: "PolicyStats") -> "PolicyStats":
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        sums["max_prob_gap"] = max(self.max_prob_gap, other.max_prob_gap)
        return PolicyStats(**sums)
