"""Starts groups while the ledger has credit, and hands out those that survive.

Each group is a task. When one ends it starts more and wakes `next_batch`, which is the only waiter. `close` cancels
whatever is left.
"""

import asyncio
import dataclasses
import math
from collections import Counter
from collections.abc import Awaitable, Callable

from verl_like.controller.consumer import Consumer
from verl_like.controller.health import UniformRewardWatch
from verl_like.controller.ledger import Fate, Ledger, Pace, PromptOrder
from verl_like.controller.metrics import Metrics
from verl_like.controller.tasks import cancel_all, stalled
from verl_like.errors import Starved
from verl_like.job import Job
from verl_like.records import NUM_SHOWN_GROUPS, Group
from verl_like.rollout.episodes import GroupTask


class Producer:
    def __init__(
        self, job: Job, run_group: Callable[[GroupTask], Awaitable[Group]], consumer: Consumer, fates: str, steps: range
    ) -> None:
        config = self._config = job.config
        self._prompts, self._run_group, self._consumer, self._pace = job.train, run_group, consumer, Pace.of(config)
        self._order = PromptOrder(len(job.train), config.step_size, config.data.shuffle, config.data_seed)
        total_draws = config.trainer.total_epochs * self._order.draws_per_epoch
        self.ledger = Ledger(self._pace, total_draws, fates, steps.start, steps.stop)
        is_async = config.async_training.enable
        # What shares a decode step changes the rounding. In waves, that does not depend on how long rewards take,
        # which makes a CPU run repeatable to the bit.
        self._starts_in_waves = job.layout.device.type == "cpu" and not is_async
        self._round_size = self._pace.capacity if is_async else config.data.gen_batch_size or config.step_size
        self._uniform = UniformRewardWatch(config.step_size)
        self._running: set[asyncio.Task[None]] = set()
        self._finished: dict[int, Group] = {}  # in order of completion
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._is_paused = False
        self._counts: Counter[str] = Counter()
        self._num_dropped_since_fetch = 0
        self._idle_s, self._idle_since = 0.0, _now()
        self._row_s, self._num_rows = 0.0, job.layout.num_engines * job.memory.max_num_seqs

    async def next_batch(self) -> list[Group] | None:
        """A fetch's groups in draw order, delivered to the learners. None when the prompts have run out."""
        size = self._config.fetch_size
        batch: dict[int, Group] = {}
        try:
            while len(batch) + len(self._finished) + len(self._running) + self.ledger.num_left >= size:
                self.start()
                while len(batch) < size and (draw := self.ledger.take(self._finished)) is not None:
                    batch[draw] = self._finished.pop(draw)
                if len(batch) < size:
                    await self._wait()
                elif lost := await self._consumer.receive(groups := [batch[draw] for draw in sorted(batch)]):
                    for draw in lost:
                        self.ledger.redo(batch.pop(draw).id)
                else:
                    batch, self._num_dropped_since_fetch = {}, 0
                    return groups
            if self._failure is not None:
                raise self._failure
            return None
        finally:
            for draw in batch:  # so that they do not count as trained
                self.ledger.redo(draw)

    def start(self) -> None:
        self._is_paused = False
        self._start_groups()

    async def drain(self) -> None:
        """Lets the running groups finish, and starts none until `start`."""
        self._is_paused = True
        while self._running:
            await self._wait()

    async def close(self) -> None:
        self._is_paused = True
        await cancel_all(list(self._running))

    def take_metrics(self, step_s: float) -> Metrics:
        self._note_idle_time()
        (counts, idle_s), self._counts, self._idle_s = (self._counts, self._idle_s), Counter(), 0.0
        metrics: Metrics = {
            "training/epoch": (self.ledger.num_drawn - 1) // self._order.draws_per_epoch,
            "reward/errors": counts["errors"],
            "train/failed_groups": counts[Fate.FAILED.name],
        }
        if counts["groups"]:
            metrics["train/uniform_ratio"] = counts["uniform"] / counts["groups"]
            metrics["reward/error_ratio"] = counts["errors"] / counts["responses"]
        if self._config.algorithm.filter_groups.enable:
            metrics["train/filtered_groups"] = counts[Fate.FILTERED.name]
            metrics["train/num_gen_batches"] = math.ceil(counts["drawn"] / self._round_size)
        if self._config.async_training.enable:
            metrics["rollouter/idle_ratio"] = min(idle_s / step_s, 1)
            metrics["rollouter/occupancy"], self._row_s = min(self._row_s / self._num_rows / step_s, 1), 0.0
        return metrics

    async def _wait(self) -> None:
        timeout_s = self._config.trainer.stall_timeout_s
        if self._failure is None:
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), timeout_s)
            except asyncio.TimeoutError:
                raise stalled(self._running, timeout_s) from None
        if self._failure is not None:
            raise self._failure

    def _start_groups(self) -> None:
        if self._is_paused or self._failure or (self._starts_in_waves and self._running):
            return
        self._note_idle_time()
        wants_text = self._uniform.is_watching or self._config.trainer.rollout_data_dir is not None
        # Twice what the report shows, since some are filtered.
        shown_period = max(self._config.step_size // (2 * NUM_SHOWN_GROUPS), 1)
        for _ in range(self.ledger.credit):
            draw = self.ledger.draw()
            prompt = self._prompts[self._order.row(draw)]
            task = GroupTask(draw, prompt, wants_text=wants_text or draw % shown_period == 0)
            running = asyncio.create_task(self._produce(task), name=task.prompt.origin)
            running.add_done_callback(self._on_done)
            self._running.add(running)
            self._counts["drawn"] += 1

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._note_idle_time()
        self._running.remove(task)
        if not task.cancelled() and (failure := task.exception()):
            self._failure = self._failure or failure
        self._start_groups()
        self._changed.set()

    def _note_idle_time(self) -> None:
        now = _now()
        self._idle_s += 0 if self._running else now - self._idle_since
        self._idle_since = now

    async def _produce(self, task: GroupTask) -> None:
        started = _now()
        # It comes back without its images, which the report shows.
        group = dataclasses.replace(await self._run_group(task), prompt=task.prompt)
        # A group holds its rows for about as long as their shares of its longest response.
        lengths = [outcome.num_tokens for outcome in group.outcomes]
        self._row_s += (_now() - started - group.reward_s) * sum(lengths) / max(lengths)
        self._counts["errors"] += sum(outcome.reward.error is not None for outcome in group.outcomes)
        self._counts.update(groups=1, uniform=int(group.is_uniform), responses=len(group.outcomes))
        lacks_baseline = group.greedy is not None and group.greedy.reward.score is None
        if len(group.scored) < min(2, len(group.outcomes)) or lacks_baseline:
            self._drop(group, Fate.FAILED)
            return
        self._uniform.observe(group)
        if await self._consumer.wants(group):
            self._finished[group.id] = group
        else:
            self._drop(group, Fate.FILTERED)

    def _drop(self, group: Group, fate: Fate) -> None:
        self.ledger.drop(group.id, fate)
        self._counts[fate.name] += 1
        self._num_dropped_since_fetch += 1
        rounds, size = self._config.algorithm.filter_groups.max_num_gen_batches, self._config.fetch_size
        if rounds and self._num_dropped_since_fetch > rounds * self._round_size - size:
            raise Starved(
                f"{self._num_dropped_since_fetch} groups were dropped, so {rounds * self._round_size} prompts cannot "
                f"give {size} whose rewards differ. The task is too hard or too easy for the model, or the reward "
                "never fires. To draw more, raise algorithm.filter_groups.max_num_gen_batches."
            )


def _now() -> float:
    return asyncio.get_running_loop().time()
