"""The loss, token by token. Every tensor here has one entry for each sampled token."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from verl_like.algorithms.kl import kl_estimate
from verl_like.config.schema import Config
from verl_like.config.schema.actor import ActorConfig

# In these, a token's gradient depends on its whole episode.
EPISODE_LOSSES = ("gspo", "geo_mean")


@dataclass(frozen=True)
class LossInputs:
    advantages: Tensor
    kept: Tensor
    """False for rejected tokens, whose weights are 0."""
    policy_weights: Tensor
    weights: Tensor
    """Of the entropy and KL terms. Both kinds include the mini-batch's denominator, so losses simply add up."""
    old_logprobs: Tensor | None = None
    """None while the policy is still the one that sampled: the ratio is then exactly 1."""
    ref_logprobs: Tensor | None = None
    episode_log_ratios: Tensor | None = None
    """The mean log ratio of the token's episode, for `EPISODE_LOSSES` once there are old log-probs."""

    def map(self, change: Callable[[Tensor], Tensor]) -> "LossInputs":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return LossInputs(**{name: change(column) for name, column in columns.items() if column is not None})


@dataclass(frozen=True)
class PolicyTerm:
    losses: Tensor
    clipped: Tensor | None = None
    dual_clipped: Tensor | None = None


@dataclass(frozen=True)
class Loss:
    """Some tokens' share of a mini-batch's loss."""

    total: Tensor
    sums: dict[str, Tensor]
    """Shares of the metrics. They add up over the mini-batch like the loss."""


def compute_loss(logprobs: Tensor, entropies: Tensor, inputs: LossInputs, settings: Config) -> Loss:
    config = settings.actor
    old_logprobs = logprobs.detach() if inputs.old_logprobs is None else inputs.old_logprobs
    log_ratios = (logprobs - old_logprobs).clamp(-20, 20)
    term = _POLICY_LOSSES[settings.loss_mode](logprobs, log_ratios, inputs, config)
    total = (term.losses * inputs.policy_weights).sum()
    sums = {"pg_loss": total, "ppo_kl": -(log_ratios * inputs.kept).sum()}
    for name, flags in (("pg_clipfrac", term.clipped), ("pg_clipfrac_lower", term.dual_clipped)):
        sums[name] = total.new_zeros(()) if flags is None else (flags & inputs.kept).sum()
    if config.entropy_coeff:
        total = total - config.entropy_coeff * (entropies * inputs.weights).sum()
    if config.has_kl_term:
        assert inputs.ref_logprobs is not None
        sums["kl_loss"] = (kl_estimate(logprobs, inputs.ref_logprobs, config.kl_loss_type) * inputs.weights).sum()
        total = total + config.kl_loss_coef * sums["kl_loss"]
    return Loss(total, {name: value.detach() for name, value in sums.items()})


def episode_log_ratios(log_ratios: Tensor, inputs: LossInputs, lengths: tuple[int, ...], settings: Config) -> Tensor:
    if settings.loss_mode == "geo_mean":
        log_ratios = _clip_gains(log_ratios, inputs.advantages, settings.actor)
    episodes = zip((log_ratios * inputs.kept).split(lengths), inputs.kept.split(lengths), strict=True)
    return torch.cat([(part.sum() / mask.sum().clamp(min=1)).expand(len(part)) for part, mask in episodes])


def _clip_widths(config: ActorConfig) -> tuple[float, float]:
    low = config.clip_ratio if config.clip_ratio_low is None else config.clip_ratio_low
    return low, config.clip_ratio if config.clip_ratio_high is None else config.clip_ratio_high


def _clip(ratios: Tensor, config: ActorConfig) -> Tensor:
    low, high = _clip_widths(config)
    return ratios.clamp(1 - low, 1 + high)


def _clip_gains(log_ratios: Tensor, advantages: Tensor, config: ActorConfig) -> Tensor:
    low, high = _clip_widths(config)
    return torch.where(advantages > 0, log_ratios.clamp(max=high), log_ratios.clamp(min=-low))


def _clipped_surrogate(ratios: Tensor, advantages: Tensor, config: ActorConfig) -> PolicyTerm:
    plain, clipped = -advantages * ratios, -advantages * _clip(ratios, config)
    is_clipped = clipped > plain
    return PolicyTerm(torch.where(is_clipped, clipped, plain), is_clipped)


def _vanilla(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    term = _clipped_surrogate(log_ratios.exp(), inputs.advantages, config)
    ceiling = -inputs.advantages * config.clip_ratio_c
    dual_clipped = (inputs.advantages < 0) & (term.losses > ceiling)
    return PolicyTerm(torch.where(dual_clipped, ceiling, term.losses), term.clipped, dual_clipped)


def _gspo(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    # The value is the episode's ratio, and the gradient is the token's own.
    shared = 0.0 if inputs.episode_log_ratios is None else inputs.episode_log_ratios
    ratios = (shared + (logprobs - logprobs.detach())).clamp(max=10).exp()
    return _clipped_surrogate(ratios, inputs.advantages, config)


def _geo_mean(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    own = _clip_gains(log_ratios, inputs.advantages, config)
    shared = 0.0 if inputs.episode_log_ratios is None else inputs.episode_log_ratios
    return PolicyTerm(-inputs.advantages * (shared + (own - own.detach())).exp(), own != log_ratios)


def _cispo(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    ratios = log_ratios.detach().exp()
    clipped = _clip(ratios, config)
    return PolicyTerm(-clipped * inputs.advantages * logprobs, clipped != ratios)


def _sapo(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    tau = torch.where(inputs.advantages > 0, config.tau_pos, config.tau_neg)
    return PolicyTerm(-inputs.advantages * 4 / tau * torch.sigmoid(tau * log_ratios.expm1()))


def _reinforce(logprobs: Tensor, log_ratios: Tensor, inputs: LossInputs, config: ActorConfig) -> PolicyTerm:
    return PolicyTerm(-inputs.advantages * logprobs)


_POLICY_LOSSES: dict[str, Callable[[Tensor, Tensor, LossInputs, ActorConfig], PolicyTerm]] = {
    "vanilla": _vanilla,
    "gspo": _gspo,
    "cispo": _cispo,
    "sapo": _sapo,
    "geo_mean": _geo_mean,
    "gpg": _reinforce,
    "reinforce": _reinforce,
}
