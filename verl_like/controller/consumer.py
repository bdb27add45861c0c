"""Trains on a fetch's groups: advantages, then updates."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from verl_like.algorithms.advantages import Advantages, GroupReturns, estimate_advantages
from verl_like.algorithms.aggregation import BatchSize
from verl_like.algorithms.dapo import filter_values
from verl_like.algorithms.kl import next_kl_coef
from verl_like.algorithms.schedules import mini_batches
from verl_like.config.schema import Config
from verl_like.config.schema.algorithm import FilterGroupsConfig
from verl_like.controller import metrics as step_metrics
from verl_like.controller.balancing import deal
from verl_like.controller.health import GradientWatch, check_logprob_gap
from verl_like.controller.metrics import Metrics, Stopwatch
from verl_like.controller.workers import Workers
from verl_like.errors import ConfigError
from verl_like.learner.reports import Correction, PolicyStats, UpdateReport
from verl_like.learner.worker import EpisodeId, TrainingWorker
from verl_like.records import Group

T = TypeVar("T")


class Consumer:
    def __init__(self, workers: Workers, config: Config, dtype: str, attention_length: float, kl_coef: float) -> None:
        self._workers, self._config, self._dtype, self._attention_length = workers, config, dtype, attention_length
        self.kl_coef = kl_coef
        self._gradients = GradientWatch()
        self._replica_of: dict[int, dict[int, int]] = {}  # by group and episode
        correction = config.algorithm.rollout_correction
        self._corrects = config.uses_importance_weights or correction.rollout_rs is not None
        self._corrections: dict[EpisodeId, Correction] = {}

    async def wants(self, group: Group) -> bool:
        """DAPO's dynamic sampling."""
        algorithm = self._config.algorithm
        if not algorithm.filter_groups.enable or len(group.outcomes) == 1:
            return True
        if algorithm.filter_groups.metric != "seq_final_reward" or not algorithm.use_kl_in_reward:
            return _passes(filter_values(group.scored, algorithm.filter_groups.metric), algorithm.filter_groups)
        if await self.receive([group]):
            return True  # its loss shows again when its batch is delivered
        (returns,) = await self._returns([group], Stopwatch())
        if not (is_wanted := _passes([episode.reward for episode in returns.episodes], algorithm.filter_groups)):
            await self._release([group.id])
        return is_wanted

    async def receive(self, groups: list[Group]) -> set[int]:
        """Has the learners fetch the groups' episodes. Returns the ids of those that are lost."""
        size = self._config.actor.ppo_mini_batch_size
        updates = [
            [g for g in groups[at : at + size] if g.id not in self._replica_of] for at in range(0, len(groups), size)
        ]
        shares = deal(updates, self._workers.num_replicas, self._attention_length, self._will_be_skipped)
        for replica, own in enumerate(shares):
            for share in own:
                self._replica_of.setdefault(share.group_id, {}).update(dict.fromkeys(share.scores, replica))
        lost = set(
            itertools.chain(*await self._workers.on_learners(lambda worker, replica: worker.receive(shares[replica])))
        )
        if lost:
            await self._release(sorted(lost))
        return lost

    async def train(self, groups: list[Group], fetch: int, lr: float, timed: Stopwatch) -> Metrics:
        """`fetch` counts from 0 over the whole run."""
        config, ids = self._config, _ids(groups)
        returns = await self._returns(groups, timed)
        with timed("adv"):
            advantages = estimate_advantages(returns, config.algorithm)
            has_gradient = await self._set_advantages(groups, advantages)
        if config.actor.has_kl_term:
            with timed("ref"):
                await self._all(lambda worker: worker.score_reference(ids))

        updates = mini_batches(groups, config.actor, seed=[config.trainer.seed, fetch])
        with timed("old_log_prob"):
            # While the weights are the old ones, an update's own forward pass gives its old log-probs.
            has_moved = config.async_training.compute_prox_log_prob and fetch % config.fetches_per_step > 0
            later = sorted(set(ids) - set([] if has_moved else _ids(updates[0])))
            if later and not (config.bypasses_old_logprobs or self._corrects or config.algorithm.use_kl_in_reward):
                await self._all(lambda worker: worker.score_old(later))
            if not has_gradient:
                await self._all(lambda worker: worker.probe(ids[0]))
        with timed("update_actor"):
            done = [await self._update(members, lr) for members in updates]
        corrections, self._corrections = list(self._corrections.values()), {}
        stats = await self._release(ids)

        is_comparable = config.rollout.has_comparable_logprobs
        if stats.num_fresh_tokens and is_comparable:
            check_logprob_gap(stats.fresh_logprob_gap / stats.num_fresh_tokens, stats.num_fresh_tokens, self._dtype)
        size = self._size(groups)
        return {
            **step_metrics.of_rewards(groups, returns, advantages),
            **step_metrics.of_policy(stats, is_comparable),
            **step_metrics.of_corrections(corrections, size.num_tokens),
            **step_metrics.of_updates([report for report, _ in done], [batch for _, batch in done], config.actor),
            **self._adapt_kl_coef(stats, size.num_episodes),
            "actor/lr": lr,
        }

    async def _all(self, call: Callable[[TrainingWorker], Awaitable[T]]) -> list[T]:
        return await self._workers.on_learners(lambda worker, replica: call(worker))

    async def _merged(self, call: Callable[[TrainingWorker], Awaitable[dict[EpisodeId, T]]]) -> dict[EpisodeId, T]:
        return {id_: value for part in await self._all(call) for id_, value in part.items()}

    async def _returns(self, groups: list[Group], timed: Stopwatch) -> list[GroupReturns]:
        ids, has_kl = _ids(groups), self._config.algorithm.use_kl_in_reward
        corrects_now = self._corrects and not self._config.bypasses_old_logprobs
        if has_kl or corrects_now:
            with timed("old_log_prob"):
                await self._all(lambda worker: worker.score_old(ids))
        if has_kl:
            with timed("ref"):
                await self._all(lambda worker: worker.score_reference(ids))
        if corrects_now:
            self._corrections = await self._merged(lambda worker: worker.correct(ids))
        returns = await self._merged(lambda worker: worker.compute_returns(ids, self.kl_coef))
        return [
            GroupReturns(
                [returns[id_] for id_ in _episodes([group])], (group.greedy and group.greedy.shaped_score) or 0.0
            )
            for group in groups
        ]

    async def _set_advantages(self, groups: list[Group], advantages: Advantages) -> bool:
        by_replica: list[dict] = [{} for _ in range(self._workers.num_replicas)]
        for (group_id, index), advantage in zip(_episodes(groups), itertools.chain(*advantages), strict=True):
            by_replica[self._replica_of[group_id][index]][group_id, index] = advantage
        return any(await self._workers.on_learners(lambda worker, replica: worker.set_advantages(by_replica[replica])))

    async def _update(self, groups: list[Group], lr: float) -> tuple[UpdateReport, BatchSize]:
        ids, batch, normalized_over = _ids(groups), self._size(groups), self._corrections
        if self._corrects and self._config.bypasses_old_logprobs:
            normalized_over = await self._merged(lambda worker: worker.correct(ids))
            self._corrections |= normalized_over
        scale = 1.0
        if self._corrects:
            batch = BatchSize(batch.num_episodes, sum(self._corrections[id_].num_kept for id_ in _episodes(groups)))
            if self._config.algorithm.rollout_correction.rollout_is_batch_normalize:
                _, weight_sum, num_weights = map(sum, zip(*normalized_over.values(), strict=True))
                scale = num_weights / weight_sum

        reports = await self._all(lambda worker: worker.update(ids, batch, scale, lr))
        self._gradients.observe(reports[0].grad_norm)
        sums: Counter[str] = Counter()
        for report in reports:
            sums.update(report.sums)
        return UpdateReport(dict(sums), sum(report.num_tokens for report in reports), reports[0].grad_norm), batch

    async def _release(self, ids: list[int]) -> PolicyStats:
        for group_id in ids:
            del self._replica_of[group_id]
        return sum(await self._all(lambda worker: worker.release(ids)), PolicyStats())

    def _will_be_skipped(self, group: Group) -> bool:
        """Only a guess for balancing: the learner tests the final advantage."""
        algorithm = self._config.algorithm
        centers = algorithm.adv_estimator in ("grpo", "rloo") and not algorithm.use_kl_in_reward
        return centers and not self._config.actor.needs_every_token and group.is_uniform

    @staticmethod
    def _size(groups: list[Group]) -> BatchSize:
        lengths = [outcome.num_tokens for group in groups for outcome in group.scored]
        return BatchSize(len(lengths), sum(lengths))

    def _adapt_kl_coef(self, stats: PolicyStats, num_episodes: int) -> Metrics:
        if not self._config.algorithm.use_kl_in_reward:
            return {}
        kl, used = stats.reward_kl / num_episodes, self.kl_coef
        self.kl_coef = next_kl_coef(used, kl, num_episodes, self._config.algorithm.kl_ctrl)
        return {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": used}


def _ids(groups: list[Group]) -> list[int]:
    return [group.id for group in groups]


def _episodes(groups: list[Group]) -> list[EpisodeId]:
    return [
        (g.id, index) for g in groups for index, outcome in enumerate(g.outcomes) if outcome.reward.score is not None
    ]


def _passes(values: list[Any], rule: FilterGroupsConfig) -> bool:
    if rule.mean_between is None:
        return any(first != second for first, second in itertools.pairwise(values))
    if any(isinstance(value, str) for value in values):
        raise ConfigError(f"algorithm.filter_groups.mean_between needs numbers, and metric={rule.metric} is text.")
    return bool(values) and rule.mean_between[0] < sum(values) / len(values) < rule.mean_between[1]
