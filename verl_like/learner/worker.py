"""A learner's side of a step. It holds the per-token columns; the controller sees only ids and sums."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from verl_like.algorithms.advantages import Advantage, Floats, Returns, token_returns
from verl_like.algorithms.aggregation import BatchSize, policy_aggregation, token_weight
from verl_like.algorithms.kl import kl_estimate
from verl_like.algorithms.losses import LossInputs
from verl_like.config.schema import Aggregation, Config
from verl_like.errors import RunError
from verl_like.learner.head import Scores
from verl_like.learner.learner import Learner
from verl_like.learner.packing import assign_packs, build_pack
from verl_like.learner.reports import PolicyStats, UpdateReport
from verl_like.records import Episode, Group, Pack

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class _Columns:
    """One episode, with an entry in each column for each sampled token. They fill in as the step goes on."""

    episode: Episode
    score: float
    rollout_logprobs: Tensor
    old: Scores | None = None
    ref_logprobs: Tensor | None = None
    returns: Floats | None = None
    advantages: Tensor | None = None
    is_skipped: bool = False


class TrainingWorker:
    def __init__(self, learner: Learner, config: Config, token_budget: int) -> None:
        self.learner = learner
        self._config = config
        self._token_budget = token_budget
        self._groups: dict[int, list[_Columns]] = {}

    async def receive(self, groups: Sequence[Group]) -> None:
        for group in (group for group in groups if group.id not in self._groups):
            self._groups[group.id] = [
                _Columns(episode, outcome.shaped_score, _rollout_logprobs(episode))
                for episode, outcome in zip(await group.payload.fetch(), group.outcomes, strict=True)
                if outcome.shaped_score is not None
            ]

    async def score_old(self, group_ids: Sequence[int]) -> None:
        self._score_old([columns for columns in self._trained(group_ids) if columns.old is None])

    async def score_reference(self, group_ids: Sequence[int]) -> None:
        def score(wanted: list[_Columns]) -> None:
            for members, pack in self._packs(wanted):
                parts = self.learner.score_reference(pack).logprobs.cpu().split(pack.episode_lengths)
                for columns, logprobs in zip(members, parts, strict=True):
                    columns.ref_logprobs = logprobs

        self._within_memory(score, [columns for columns in self._trained(group_ids) if columns.ref_logprobs is None])

    async def compute_returns(self, group_ids: Sequence[int], kl_coef: float) -> dict[int, list[Returns]]:
        return {id_: [self._returns(columns, kl_coef) for columns in self._groups[id_]] for id_ in group_ids}

    async def set_advantages(self, advantages: Mapping[int, Sequence[Advantage]]) -> None:
        actor = self._config.actor
        for group_id, group_advantages in advantages.items():
            for columns, advantage in zip(self._groups[group_id], group_advantages, strict=True):
                assert columns.returns is not None
                columns.advantages = torch.from_numpy(advantage.offset + advantage.scale * columns.returns).float()
                columns.is_skipped = not (actor.needs_every_token or columns.advantages.any())

    async def update(self, group_ids: Sequence[int], batch: BatchSize, lr: float) -> UpdateReport:
        """Without old log-probs, the weights must still be those that the step began with."""
        trained = self._trained(group_ids)
        has_old = all(columns.old is not None for columns in trained)

        def accumulate(trained: list[_Columns]) -> Counter[str]:
            self.learner.optimizer.zero_gradients()
            sums: Counter[str] = Counter()
            for members, pack in self._packs(trained):
                scores, shares = self.learner.accumulate(pack, self._loss_inputs(members, batch, has_old))
                sums.update({name: float(share) for name, share in shares.items()})
                if not has_old:
                    _keep_as_old(members, scores, pack)
            return sums

        sums = self._within_memory(accumulate, trained)
        num_tokens = sum(len(columns.rollout_logprobs) for columns in trained)
        return UpdateReport(dict(sums), num_tokens, self.learner.optimizer.step(lr))

    async def policy_stats(self, group_ids: Sequence[int]) -> PolicyStats:
        episodes = [columns for id_ in group_ids for columns in self._groups[id_]]
        return sum((self._stats(columns) for columns in episodes if columns.old is not None), PolicyStats())

    async def probe(self, group_id: int) -> None:
        """Scores one episode even if it is skipped, so that there is something to compare the engine with."""
        self._score_old(self._groups[group_id][:1])

    async def release(self, group_ids: Sequence[int]) -> None:
        for group_id in group_ids:
            del self._groups[group_id]

    def _trained(self, group_ids: Sequence[int]) -> list[_Columns]:
        return [columns for id_ in group_ids for columns in self._groups[id_] if not columns.is_skipped]

    def _score_old(self, wanted: list[_Columns]) -> None:
        def score(wanted: list[_Columns]) -> None:
            for members, pack in self._packs(wanted):
                _keep_as_old(members, self.learner.score(pack), pack)

        self._within_memory(score, wanted)

    def _packs(self, episodes: list[_Columns]) -> Iterator[tuple[list[_Columns], Pack]]:
        model = self.learner.model
        for indices in assign_packs([c.episode for c in episodes], self._token_budget, model.shares_prompts):
            members = [episodes[index] for index in indices]
            yield members, build_pack([c.episode for c in members], model.shares_prompts, model.device)

    def _within_memory(self, work: Callable[[list[_Columns]], T], episodes: list[_Columns]) -> T:
        """Runs `work` again with smaller packs, and at last with recomputation, until it fits the device."""
        while True:
            try:
                return work(episodes)
            except torch.OutOfMemoryError as error:
                longest = max(len(s.prefix) + len(s.token_ids) for c in episodes for s in c.episode.sequences)
                if self._token_budget > longest:
                    self._token_budget //= 2
                    logger.warning("Out of memory; trying again with packs of %d tokens.", self._token_budget)
                elif not self.learner.model.recomputes:
                    self.learner.model.recompute_activations()
                    logger.warning("Out of memory; trying again with activation recomputation.")
                else:
                    raise RunError(
                        f"One sequence of {longest} tokens does not fit the device's memory. Lower "
                        "data.max_prompt_length or data.max_response_length, or train with LoRA (model.lora_rank)."
                    ) from error

    def _reward_kl(self, columns: _Columns) -> Floats:
        if not self._config.algorithm.use_kl_in_reward:
            return np.zeros(len(columns.rollout_logprobs))
        assert columns.old is not None and columns.ref_logprobs is not None
        return (
            kl_estimate(columns.old.logprobs, columns.ref_logprobs, self._config.algorithm.kl_penalty).double().numpy()
        )

    def _returns(self, columns: _Columns, kl_coef: float) -> Returns:
        rewards = -kl_coef * self._reward_kl(columns)
        rewards[-1] += columns.score
        runs_on = np.concatenate([np.r_[s.sampled[1:], False][s.sampled] for s in columns.episode.sequences])
        columns.returns = token_returns(rewards, runs_on, self._config.algorithm)
        return Returns.summarize(float(rewards.sum()), columns.returns)

    def _stats(self, columns: _Columns) -> PolicyStats:
        assert columns.old is not None
        return PolicyStats.of_episode(columns.old, columns.rollout_logprobs, float(self._reward_kl(columns).mean()))

    def _loss_inputs(self, members: list[_Columns], batch: BatchSize, has_old: bool) -> LossInputs:
        actor = self._config.actor
        scale_factor = actor.loss_scale_factor or self._config.data.max_response_length
        lengths = [len(columns.rollout_logprobs) for columns in members]

        def weights(mode: Aggregation) -> Tensor:
            return torch.cat([torch.full((n,), token_weight(mode, n, batch, scale_factor)) for n in lengths])

        advantages = _joined([columns.advantages for columns in members])
        assert advantages is not None
        return LossInputs(
            advantages=advantages,
            policy_weights=weights(policy_aggregation(actor)),
            weights=weights(actor.loss_agg_mode),
            old_logprobs=_joined([columns.old.logprobs for columns in members if has_old and columns.old]),
            ref_logprobs=_joined([columns.ref_logprobs for columns in members]),
        ).map(lambda column: column.to(self.learner.model.device))


def _joined(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None


def _rollout_logprobs(episode: Episode) -> Tensor:
    return torch.from_numpy(np.concatenate([s.rollout_logprobs[s.sampled] for s in episode.sequences]))


def _keep_as_old(members: list[_Columns], scores: Scores, pack: Pack) -> None:
    logprobs, entropies = (column.cpu().split(pack.episode_lengths) for column in (scores.logprobs, scores.entropies))
    for columns, *parts in zip(members, logprobs, entropies, strict=True):
        columns.old = Scores(*parts)
