"""Trains on a step's groups: advantages, then updates."""

from verl_like.algorithms.advantages import GroupReturns, estimate_advantages
from verl_like.algorithms.aggregation import BatchSize
from verl_like.algorithms.dapo import filter_values
from verl_like.algorithms.kl import next_kl_coef
from verl_like.algorithms.schedules import mini_batches
from verl_like.config.schema import Config
from verl_like.controller import metrics as step_metrics
from verl_like.controller.health import GradientWatch, check_logprob_gap
from verl_like.controller.metrics import Metrics, Stopwatch
from verl_like.learner.reports import PolicyStats, UpdateReport
from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group


class Consumer:
    def __init__(self, trainer: TrainingWorker, config: Config, dtype: str, kl_coef: float) -> None:
        self._trainer, self._config, self._dtype = trainer, config, dtype
        self.kl_coef = kl_coef
        self._gradients = GradientWatch()

    async def wants(self, group: Group) -> bool:
        """DAPO's dynamic sampling."""
        algorithm = self._config.algorithm
        if not algorithm.filter_groups.enable or len(group.outcomes) == 1:
            return True
        if algorithm.filter_groups.metric != "seq_final_reward" or not algorithm.use_kl_in_reward:
            return _varies(filter_values(group.scored, algorithm.filter_groups.metric))
        (returns,) = await self._returns([group], Stopwatch())
        if not (is_wanted := _varies([episode.reward for episode in returns.episodes])):
            await self._trainer.release([group.id])
        return is_wanted

    async def train(self, groups: list[Group], step: int, lr: float, timed: Stopwatch) -> Metrics:
        config, trainer, ids = self._config, self._trainer, _ids(groups)
        returns = await self._returns(groups, timed)
        with timed("adv"):
            advantages = estimate_advantages(returns, config.algorithm)
            await trainer.set_advantages(dict(zip(ids, advantages, strict=True)))
        if config.actor.has_kl_term:
            with timed("ref"):
                await trainer.score_reference(ids)

        updates = mini_batches(groups, config.actor, seed=[config.trainer.seed, step])
        with timed("old_log_prob"):
            # The first update runs on the weights that sampled, so its own forward pass gives its old log-probs.
            await trainer.score_old(sorted(set(ids) - set(_ids(updates[0]))))
            if not config.actor.needs_every_token and not any(a.offset or a.scale for row in advantages for a in row):
                await trainer.probe(ids[0])
        with timed("update_actor"):
            reports = [await self._update(members, lr) for members in updates]
        stats = await trainer.policy_stats(ids)
        await trainer.release(ids)

        if stats.num_tokens:
            check_logprob_gap(stats.logprob_gap / stats.num_tokens, self._dtype)
        return {
            **step_metrics.of_rewards(groups, returns, advantages),
            **step_metrics.of_lengths(groups, config.data),
            **step_metrics.of_policy(stats),
            **step_metrics.of_updates(reports, [_size(members) for members in updates], config.actor),
            **self._adapt_kl_coef(stats, _size(groups).num_episodes),
            "actor/lr": lr,
        }

    async def _returns(self, groups: list[Group], timed: Stopwatch) -> list[GroupReturns]:
        await self._trainer.receive(groups)
        if self._config.algorithm.use_kl_in_reward:
            with timed("old_log_prob"):
                await self._trainer.score_old(_ids(groups))
            with timed("ref"):
                await self._trainer.score_reference(_ids(groups))
        returns = await self._trainer.compute_returns(_ids(groups), self.kl_coef)
        return [
            GroupReturns(returns[group.id], (group.greedy and group.greedy.shaped_score) or 0.0) for group in groups
        ]

    async def _update(self, groups: list[Group], lr: float) -> UpdateReport:
        report = await self._trainer.update(_ids(groups), _size(groups), lr)
        self._gradients.observe(report.grad_norm)
        return report

    def _adapt_kl_coef(self, stats: PolicyStats, num_episodes: int) -> Metrics:
        if not self._config.algorithm.use_kl_in_reward:
            return {}
        kl, used = stats.reward_kl / num_episodes, self.kl_coef
        self.kl_coef = next_kl_coef(used, kl, num_episodes, self._config.algorithm.kl_ctrl)
        return {"actor/reward_kl_penalty": kl, "actor/reward_kl_penalty_coeff": used}


def _ids(groups: list[Group]) -> list[int]:
    return [group.id for group in groups]


def _size(groups: list[Group]) -> BatchSize:
    lengths = [outcome.num_tokens for group in groups for outcome in group.scored]
    return BatchSize(len(lengths), sum(lengths))


def _varies(values: list) -> bool:
    return any(value != values[0] for value in values)
