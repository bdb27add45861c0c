"""A learner's side of a step. It holds the per-token columns; the controller sees only ids and sums.

Every rank gets every call, with the ids of whole batches, and works on the episodes that it holds of them.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from verl_like.algorithms.advantages import Advantage, Returns
from verl_like.algorithms.aggregation import BatchSize
from verl_like.config.schema import Config
from verl_like.errors import RunError
from verl_like.learner.columns import Columns, loss_inputs
from verl_like.learner.head import Scores
from verl_like.learner.learner import Learner, Snapshot
from verl_like.learner.packing import assign_packs, build_pack
from verl_like.learner.policy import Policy
from verl_like.learner.reports import Correction, PolicyStats, UpdateReport
from verl_like.records import Pack, Payload

logger = logging.getLogger(__name__)
T = TypeVar("T")
EpisodeId = tuple[int, int]
"""A group's id, and an index into its episodes."""


@dataclass(frozen=True)
class Share:
    """The episodes of a group that one rank trains on."""

    group_id: int
    payload: Payload
    scores: dict[int, float]


class TrainingWorker:
    def __init__(self, learner: Learner, config: Config) -> None:
        self.learner, self._config = learner, config
        self._token_budget = learner.plan.token_budget * learner.plan.sequence_parallel_size
        if learner.plan.is_distributed and not learner.model.shares_prompts:
            self._token_budget = 1  # each sequence is a call of the model, and ranks must make equally many
        self._groups: dict[int, dict[int, Columns]] = defaultdict(dict)
        self._step_version = 0
        self._has_updated = False
        self._step_weights: Snapshot | None = None

    async def begin_step(self, version: int) -> None:
        self._step_version, self._has_updated = version, False
        if self._config.async_training.compute_prox_log_prob and self._config.fetches_per_step > 1:
            self._step_weights = self.learner.snapshot()

    async def receive(self, shares: Sequence[Share]) -> list[int]:
        """Returns the groups whose episodes are lost."""
        payloads = await asyncio.gather(*(share.payload.fetch() for share in shares))
        for share, episodes in zip(shares, payloads, strict=True):
            for index, score in share.scores.items() if episodes else ():
                assert episodes is not None
                self._groups[share.group_id][index] = Columns(episodes[index], score, self._config)
        return [share.group_id for share, episodes in zip(shares, payloads, strict=True) if episodes is None]

    async def score_old(self, group_ids: Sequence[int]) -> None:
        snapshot = self._step_weights if self._has_updated else None
        with self.learner.using(snapshot):
            wanted = [columns for columns in self._trained(group_ids) if columns.old_logprobs is None]
            for columns, scores in self._score(wanted):
                columns.observe(scores, self._step_version if snapshot else self._version)

    async def score_reference(self, group_ids: Sequence[int]) -> None:
        with self.learner.reference() as reference:
            wanted = [columns for columns in self._trained(group_ids) if columns.ref_logprobs is None]
            for columns, scores in self._score(wanted, reference):
                columns.ref_logprobs = scores.logprobs

    async def probe(self, group_id: int) -> None:
        """Scores one episode even if it is skipped, so that there is something to compare the engine with."""
        for columns, scores in self._score(list(self._held([group_id]).values())[:1]):
            columns.observe(scores, self._version)

    async def correct(self, group_ids: Sequence[int]) -> dict[EpisodeId, Correction]:
        """Sets importance weights and rejects tokens: by the old log-probs, or in bypass by the current policy's."""
        held = self._held(group_ids)
        if not self._config.bypasses_old_logprobs:
            return {id_: c.correct(c.old_logprobs) for id_, c in held.items() if c.old_logprobs is not None}
        current = dict(self._score(list(held.values())))
        return {id_: columns.correct(current[columns].logprobs) for id_, columns in held.items()}

    async def compute_returns(self, group_ids: Sequence[int], kl_coef: float) -> dict[EpisodeId, Returns]:
        return {id_: columns.compute_returns(kl_coef) for id_, columns in self._held(group_ids).items()}

    async def set_advantages(self, advantages: Mapping[EpisodeId, Advantage]) -> bool:
        """Returns whether any of the episodes has a gradient."""
        for (group_id, index), advantage in advantages.items():
            self._groups[group_id][index].set_advantage(advantage)
        return not all(self._groups[group_id][index].is_skipped for group_id, index in advantages)

    async def update(
        self, group_ids: Sequence[int], batch: BatchSize, importance_scale: float, lr: float
    ) -> UpdateReport:
        """Episodes that have no old log-probs take them from this pass."""

        def accumulate(trained: list[Columns]) -> Counter[str]:
            self.learner.optimizer.zero_gradients()
            sums: Counter[str] = Counter()
            members, packs = self._packs(trained)
            device = self.learner.model.device
            inputs = [
                loss_inputs(own, batch, importance_scale, self._config).map(lambda c: c.to(device)) for own in members
            ]
            for packed, pack, (scores, shares) in zip(
                members, packs, self.learner.accumulate(packs, inputs), strict=True
            ):
                sums.update({name: float(share) for name, share in shares.items()})
                for columns, own in zip(packed, _by_episode(scores, pack), strict=True):
                    columns.observe(own, self._version)
            return sums

        trained = [columns for columns in self._trained(group_ids) if columns.kept.any()]
        sums = self._within_memory(accumulate, trained)
        self._has_updated = True
        num_tokens = sum(int(columns.kept.sum()) for columns in trained)
        return UpdateReport(dict(sums), num_tokens, self.learner.optimizer.step(lr))

    async def release(self, group_ids: Sequence[int]) -> PolicyStats:
        held = self._held(group_ids).values()
        for group_id in group_ids:
            self._groups.pop(group_id, None)
        reward_kl = sum(float(columns.reward_kl().mean()) for columns in held if columns.ref_logprobs is not None)
        return sum((columns.stats for columns in held if columns.stats), PolicyStats(reward_kl=reward_kl))

    @property
    def _version(self) -> int | None:
        return None if self._has_updated else self._step_version

    def _held(self, group_ids: Sequence[int]) -> dict[EpisodeId, Columns]:
        return {(id_, index): columns for id_ in group_ids for index, columns in self._groups.get(id_, {}).items()}

    def _trained(self, group_ids: Sequence[int]) -> list[Columns]:
        return [columns for columns in self._held(group_ids).values() if not columns.is_skipped]

    def _score(self, episodes: list[Columns], policy: Policy | None = None) -> list[tuple[Columns, Scores]]:
        def score(episodes: list[Columns]) -> list[tuple[Columns, Scores]]:
            members, packs = self._packs(episodes)
            scored = zip(members, map(_by_episode, self.learner.score(packs, policy), packs), strict=True)
            return [pair for packed, scores in scored for pair in zip(packed, scores, strict=True)]

        return self._within_memory(score, episodes)

    def _packs(self, episodes: list[Columns]) -> tuple[list[list[Columns]], list[Pack]]:
        model, costs = self.learner.model, (self.learner.plan.image_cost, self.learner.plan.sharing_cost)
        assigned = assign_packs([c.episode for c in episodes], self._token_budget, model.shares_prompts, *costs)
        members = [[episodes[index] for index in indices] for indices in assigned]
        num_stand_ins = self.learner.policy.most_on_any_rank(len(members)) - len(members)
        members += ([Columns.stand_in(self._config)] for _ in range(num_stand_ins))
        return members, [build_pack([c.episode for c in own], model.shares_prompts, model.device) for own in members]

    def _within_memory(self, work: Callable[[list[Columns]], T], episodes: list[Columns]) -> T:
        """Runs `work` again with smaller packs, and at last with recomputation, until it fits the device."""
        while True:
            try:
                return work(episodes)
            except torch.OutOfMemoryError as error:
                if self.learner.plan.is_distributed:
                    raise  # the other ranks are in the middle of a collective call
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


def _by_episode(scores: Scores, pack: Pack) -> list[Scores]:
    logprobs, entropies = (column.cpu().split(pack.episode_lengths) for column in (scores.logprobs, scores.entropies))
    return list(map(Scores, logprobs, entropies))
