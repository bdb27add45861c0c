"""Starts groups while the ledger has credit, and hands out those that survive."""

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from verl_like.controller.health import UniformRewardWatch
from verl_like.controller.ledger import Fate, Ledger, PromptOrder
from verl_like.controller.tasks import cancel_all, wait_for_any
from verl_like.controller.workers import Workers
from verl_like.errors import Starved
from verl_like.job import Job
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    metrics: dict[str, float]


class Producer:
    def __init__(self, job: Job, workers: Workers, fates: str, keep: Callable[[Group], Awaitable[bool]]) -> None:
        config = self._config = job.config
        self._prompts, self._workers, self._keep = job.train, workers, keep
        self._size = config.data.train_batch_size
        self._order = PromptOrder(len(job.train), self._size, config.data.shuffle, config.data_seed)
        self.ledger = Ledger(config.trainer.total_epochs * self._order.draws_per_epoch, fates)
        # What shares a decode step changes the rounding. In waves, that does not depend on how long rewards take,
        # which makes a CPU run repeatable to the bit.
        self._refills_in_waves = job.device.type == "cpu"
        self._uniform = UniformRewardWatch(self._size)
        self._running: set[asyncio.Task[Group]] = set()
        self._finished: list[Group] = []
        self._counts: Counter[str] = Counter()

    async def next_batch(self) -> Batch | None:
        """A step's groups in draw order, or None when the prompts have run out."""
        self.ledger.credit += self._size
        try:
            while len(self._finished) < self._size:
                if len(self._finished) + len(self._running) + self.ledger.num_left < self._size:
                    return None
                self._start_groups()
                done = await wait_for_any(self._running, self._config.trainer.stall_timeout_s)
                self._running -= done
                for task in done:
                    await self._admit(task.result())
        finally:
            await cancel_all(self._running)
        groups, self._finished = sorted(self._finished, key=lambda group: group.id), []
        return Batch(groups, self._take_metrics())

    def mark_trained(self, batch: Batch) -> None:
        for group in batch.groups:
            self.ledger.settle(group.id, Fate.TRAINED)

    def _start_groups(self) -> None:
        if self._refills_in_waves and self._running:
            return
        rounds = self._config.algorithm.filter_groups.max_num_gen_batches
        allowed = rounds * self._round_size - self._counts["drawn"] if rounds else self.ledger.num_left
        for _ in range(min(self.ledger.credit, self.ledger.num_left, allowed)):
            draw = self.ledger.draw()
            task = GroupTask(draw, self._prompts[self._order.row(draw)])
            self._running.add(asyncio.create_task(self._workers.run_group(task), name=task.prompt.origin))
            self._counts["drawn"] += 1
        if not self._running:
            raise Starved(
                f"Only {len(self._finished)} of {self._counts['drawn']} prompts got rewards that differ, and a step "
                f"needs {self._size}. The task is too hard or too easy for the model, or the reward never fires. "
                "To draw more, raise algorithm.filter_groups.max_num_gen_batches."
            )

    @property
    def _round_size(self) -> int:
        return self._config.data.gen_batch_size or self._size

    async def _admit(self, group: Group) -> None:
        self._counts["errors"] += sum(outcome.reward.error is not None for outcome in group.outcomes)
        lacks_baseline = group.greedy is not None and group.greedy.reward.score is None
        if len(group.scored) < min(2, len(group.outcomes)) or lacks_baseline:
            self._drop(group, Fate.FAILED)
            return
        await self._uniform.observe(group)
        if await self._keep(group):
            self._finished.append(group)
        else:
            self._drop(group, Fate.FILTERED)

    def _drop(self, group: Group, fate: Fate) -> None:
        self.ledger.settle(group.id, fate)
        self._counts[fate.name] += 1

    def _take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        metrics: dict[str, float] = {
            "training/epoch": (self.ledger.num_drawn - 1) // self._order.draws_per_epoch,
            "reward/errors": counts["errors"],
            "train/failed_groups": counts[Fate.FAILED.name],
        }
        if self._config.algorithm.filter_groups.enable:
            metrics["train/filtered_groups"] = counts[Fate.FILTERED.name]
            metrics["train/num_gen_batches"] = math.ceil(counts["drawn"] / self._round_size)
        return metrics
