"""What a learner knows of an episode, token by token. The columns fill in as a fetch goes on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from verl_like.algorithms.advantages import Advantage, Returns, token_returns
from verl_like.algorithms.aggregation import BatchSize, policy_aggregation, token_weight
from verl_like.algorithms.corrections import importance_weights, kept_tokens
from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.losses import LossInputs
from verl_like.config.schema import Config
from verl_like.config.schema.actor import Aggregation
from verl_like.learner.head import Scores
from verl_like.learner.reports import Correction, PolicyStats
from verl_like.records import Episode, TokenSequence


class Columns:
    def __init__(self, episode: Episode, score: float, config: Config) -> None:
        self.episode, self._score, self._config = episode, score, config
        self._rollout_logprobs = self._sampled([sequence.rollout_logprobs for sequence in episode.sequences])
        self.old_logprobs = self._rollout_logprobs if config.bypasses_old_logprobs else None
        self.ref_logprobs: Tensor | None = None
        self.kept = torch.ones_like(self._rollout_logprobs, dtype=torch.bool)
        self.importance = torch.ones_like(self._rollout_logprobs)
        self._returns = np.zeros(len(self.kept))
        self.advantages = torch.zeros_like(self._rollout_logprobs)
        self.is_skipped = False
        self.stats: PolicyStats | None = None

    @classmethod
    def stand_in(cls, config: Config) -> "Columns":
        """Has no gradient. A rank with fewer packs than another runs it, to make the same collective calls."""
        ones = np.ones(1, np.int64), np.ones(1, np.bool_), np.ones(1, np.float32), np.ones(1, np.int32)
        columns = cls(Episode((TokenSequence((1,), *ones),)), 0.0, config)
        columns.kept[:], columns.ref_logprobs = False, torch.zeros(1)
        return columns

    def observe(self, scores: Scores, version: int | None) -> None:
        """Keeps the learner's first look at the tokens. `version` is that of its weights, if an engine had them."""
        if self.old_logprobs is None:
            self.old_logprobs = scores.logprobs
        if self.stats is None:
            versions = self._sampled([sequence.versions for sequence in self.episode.sequences])
            is_fresh = versions == (-1 if version is None else version)
            self.stats = PolicyStats.of_episode(scores, self._rollout_logprobs, is_fresh)

    def correct(self, logprobs: Tensor) -> Correction:
        log_ratios, settings = logprobs - self._rollout_logprobs, self._config.algorithm.rollout_correction
        if self._config.uses_importance_weights:
            self.importance = importance_weights(log_ratios, settings)
        self.kept = kept_tokens(log_ratios, settings)
        counted = self.importance if settings.rollout_is in ("token", None) else self.importance[:1]
        return Correction(int(self.kept.sum()), float(counted.sum()), len(counted))

    def reward_kl(self) -> Tensor:
        if not self._config.algorithm.use_kl_in_reward:
            return torch.zeros(len(self.kept))
        assert self.old_logprobs is not None and self.ref_logprobs is not None
        return kl_estimate(self.old_logprobs, self.ref_logprobs, self._config.algorithm.kl_penalty)

    def compute_returns(self, kl_coef: float) -> Returns:
        rewards, kept = -kl_coef * self.reward_kl().double().numpy(), self.kept.numpy()
        rewards[-1] += self._score
        runs_on = self._sampled([np.append(s.sampled[1:], False) for s in self.episode.sequences]).numpy()
        self._returns = token_returns(rewards * kept, runs_on & np.append(kept[1:], False), self._config.algorithm)
        return Returns.summarize(float(rewards.sum()), self._returns[kept])

    def set_advantage(self, advantage: Advantage) -> None:
        self.advantages = torch.from_numpy(advantage.offset + advantage.scale * self._returns).float()
        self.is_skipped = not (self._config.actor.needs_every_token or self.advantages.any())

    def _sampled(self, per_sequence: list[np.ndarray]) -> Tensor:
        pairs = zip(per_sequence, self.episode.sequences, strict=True)
        return torch.from_numpy(np.concatenate([column[sequence.sampled] for column, sequence in pairs]))


def loss_inputs(members: Sequence[Columns], batch: BatchSize, importance_scale: float, config: Config) -> LossInputs:
    scale_factor = config.actor.loss_scale_factor or config.data.max_response_length

    def weights(mode: Aggregation) -> Tensor:
        return torch.cat([c.kept * token_weight(mode, int(c.kept.sum()), batch, scale_factor) for c in members])

    importance = torch.cat([columns.importance for columns in members]) * importance_scale
    return LossInputs(
        advantages=torch.cat([columns.advantages for columns in members]),
        kept=torch.cat([columns.kept for columns in members]),
        policy_weights=weights(policy_aggregation(config)) * importance,
        weights=weights(config.actor.loss_agg_mode),
        old_logprobs=_if_all([columns.old_logprobs for columns in members]),
        ref_logprobs=_if_all([columns.ref_logprobs for columns in members]),
    )


def _if_all(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) else None
