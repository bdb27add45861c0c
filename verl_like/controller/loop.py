"""The training loop, for synchronous and async training alike: they differ in how much credit the ledger gives."""

import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from verl_like.algorithms.schedules import learning_rate
from verl_like.controller import metrics as step_metrics
from verl_like.controller.checkpoints import TrainerState
from verl_like.controller.consumer import Consumer
from verl_like.controller.health import SplitAdvisor
from verl_like.controller.metrics import Metrics, Stopwatch
from verl_like.controller.producer import Producer
from verl_like.controller.recorder import Recorder
from verl_like.controller.resume import last_step_of
from verl_like.controller.signals import StopRequest
from verl_like.controller.workers import Workers
from verl_like.errors import CheckpointError, Diverged, Starved, WorkerFailure
from verl_like.job import Job
from verl_like.records import Group

logger = logging.getLogger(__name__)


class Fetch(NamedTuple):
    """The groups whose advantages are computed together. A synchronous step has one."""

    groups: list[Group]
    number: int
    lr: float


class Controller:
    def __init__(self, job: Job, workers: Workers, state: TrainerState, recorder: Recorder, stop: StopRequest) -> None:
        self._job, self._config, self._workers, self._recorder, self._stop = job, job.config, workers, recorder, stop
        self.state = state
        """As of the last finished step."""
        self._last_step = last_step_of(job, state)
        self._total_fetches = job.last_step(state.ledger_first_step) * job.config.fetches_per_step
        self._consumer = Consumer(workers, job.config, job.memory.dtype, job.attention_length, state.kl_coef)
        self._producer = Producer(
            job, workers.run_group, self._consumer, state.fates, range(state.step, self._last_step)
        )
        self._advisor = SplitAdvisor(job.layout.num_learners, job.layout.num_engines)
        self._is_between_steps = True

    async def run(self) -> None:
        async with self._saving_on_errors():
            await self._workers.publish_weights(self.state.step)
            await self._close_step({})
            while self.state.step < self._last_step:
                timed, trained, parts = Stopwatch(), [], []
                with timed("step"):
                    async for fetch in self._fetches(timed):
                        await self._workers.begin_training()
                        parts.append(await self._consumer.train(fetch.groups, fetch.number, fetch.lr, timed))
                        trained += fetch.groups
                    if not trained:
                        break
                    published = await self._publish(self.state.step + 1, timed)
                    self._return_credit(published)
                    self._recorder.record_groups(self.state.step, trained)
                await self._close_step(await self._metrics(trained, step_metrics.over_fetches(parts) | timed.metrics))
            await self._end()

    async def _fetches(self, timed: Stopwatch) -> AsyncIterator[Fetch]:
        """A step's. There are fewer, or none, if the prompts run out or the run is asked to stop."""
        version, per_step = self.state.step, self._config.fetches_per_step
        done = version * per_step - self.state.missed_fetches
        due = min(per_step, self._total_fetches - done)
        await self._workers.on_learners(lambda worker, _: worker.begin_step(version))
        for index in range(due):
            with timed("gen"):
                groups = await self._stop.unless_stopped(self._producer.next_batch())
            if not groups:
                if index and self._stop.is_requested:
                    self.state = dataclasses.replace(self.state, missed_fetches=self.state.missed_fetches + due - index)
                    self._last_step = last_step_of(self._job, self.state)
                return
            self._is_between_steps = False
            lr = learning_rate(done + index, self._total_fetches, self._config.actor.optim)
            yield Fetch(groups, version * per_step + index, lr)

    async def _publish(self, step: int, timed: Stopwatch) -> bool:
        """Returns whether the engines got the new weights."""
        # A validation needs one version throughout. Rather than wait for it, the engines fall behind if they may.
        needs_weights = self._recorder.is_validation_due(step, step >= self._last_step)
        if not needs_weights and self._recorder.is_validating and self._producer.ledger.engines_may_fall_behind:
            return False
        with timed("gen"):
            await self._recorder.finish_validation()
            if not self._config.async_training.partial_rollout:
                await self._stop.unless_stopped(self._producer.drain())
        if self._stop.is_requested:
            return False
        with timed("update_weights"):
            await self._workers.publish_weights(step)
        return True

    def _return_credit(self, published: bool) -> None:
        ledger, step = self._producer.ledger, self.state.step + 1
        ledger.finish_step(published)
        self.state = dataclasses.replace(self.state, step=step, fates=ledger.fates, kl_coef=self._consumer.kl_coef)
        self._is_between_steps = True
        if self._config.async_training.enable and not self._stop.is_requested:
            self._producer.start()

    @contextlib.asynccontextmanager
    async def _saving_on_errors(self) -> AsyncIterator[None]:
        try:
            yield
        except (CheckpointError, Diverged, WorkerFailure):
            raise
        except Exception:
            # The weights are sound, and the user will want them once the cause is fixed.
            if self._is_between_steps:
                await self._producer.close()
                await self._workers.begin_training()
                await self._recorder.save_now(self.state)
            raise
        finally:
            await self._producer.close()
            await self._recorder.close()

    async def _close_step(self, metrics: Metrics) -> None:
        await self._recorder.close_step(self.state, metrics, is_last=self.state.step >= self._last_step)
        self._stop.raise_if_requested(f"after step {self.state.step}")

    async def _end(self) -> None:
        if self.state.step >= self._last_step:
            return
        if not self._stop.is_requested:
            if self.state.step == 0:
                raise Starved(
                    "The prompts ran out before one step had its groups: nearly all were filtered as uniform, or "
                    "their rewards failed. Check the reward, or lower data.train_batch_size."
                )
            logger.info("The prompts ran out after step %d. For more, raise trainer.total_epochs.", self.state.step)
            self._last_step = self.state.step
            await self._producer.close()
            await self._recorder.finish_validation()
            await self._workers.publish_weights(self.state.step)
        await self._close_step({})

    async def _metrics(self, groups: list[Group], metrics: Metrics) -> Metrics:
        layout, step, seconds = self._job.layout, self.state.step, metrics["timing_s/step"]
        metrics = {"training/global_step": step} | metrics | step_metrics.of_lengths(groups, self._config.data)
        metrics |= self._producer.take_metrics(seconds) | {"timing_s/reward": max(group.reward_s for group in groups)}
        metrics |= step_metrics.of_speed(metrics, layout.num_learners + layout.num_engines)
        if self._config.async_training.enable:
            metrics |= step_metrics.of_staleness(groups, step - 1)
            metrics["trainer/idle_ratio"] = metrics["timing_s/gen"] / seconds
            self._advisor.observe(metrics["trainer/idle_ratio"], metrics["rollouter/occupancy"])
        return metrics | await self._workers.memory_metrics()
