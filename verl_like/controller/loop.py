"""The training loop."""

import dataclasses
import logging
import signal
import time

from verl_like.algorithms.schedules import learning_rate
from verl_like.controller.checkpoints import CheckpointWriter, TrainerState, checkpoint_folders, prune
from verl_like.controller.consumer import Consumer
from verl_like.controller.metrics import Metrics, Stopwatch, of_speed
from verl_like.controller.producer import Producer
from verl_like.controller.run_folder import RunFolder
from verl_like.controller.signals import StopRequest
from verl_like.controller.validation import core_score, generate_validation, validation_metrics
from verl_like.controller.workers import Workers
from verl_like.errors import Interrupted, RewardError, Starved
from verl_like.job import Job
from verl_like.tracking.console import Console
from verl_like.tracking.dumps import dump_groups

logger = logging.getLogger(__name__)


class Controller:
    def __init__(
        self, job: Job, workers: Workers, state: TrainerState, folder: RunFolder, console: Console, stop: StopRequest
    ) -> None:
        self._job, self._workers, self._folder, self._console, self._stop = job, workers, folder, console, stop
        self._settings = job.config.trainer
        self._consumer = Consumer(workers.trainer, job.config, job.memory.dtype, state.kl_coef)
        self._producer = Producer(job, workers, state.fates, self._consumer.wants)
        self._state = state  # as of the last finished step
        self._last_step = job.last_step(state.ledger_first_step)
        self._saved_at = time.monotonic()

    async def run(self) -> None:
        await self._workers.publish_weights(self._state.step)
        await self._close_step({})
        try:
            while self._state.step < self._last_step and (metrics := await self._train_step()):
                await self._close_step(metrics)
        except (RewardError, Starved):
            # The weights are sound, and the user will want them once the cause is fixed.
            await self._record(self._logged(), must_save=True)
            raise
        if self._state.step < self._last_step and self._stop.signal_number is None:
            self._end_early()
        await self._close_step({})
        if not self._folder.has_final(self._state.step):
            with self._folder.writing_final(self._state.step) as folder:
                await self._workers.export(folder)

    async def _train_step(self) -> Metrics | None:
        """None if the prompts have run out, or the run was asked to stop."""
        step, timed = self._state.step + 1, Stopwatch()
        lr = learning_rate(step - 1, self._last_step, self._job.config.actor.optim)
        with timed("step"):
            with timed("gen"):
                if not (batch := await self._stop.unless_stopped(self._producer.next_batch())):
                    return None
            await self._workers.begin_training()
            metrics = await self._consumer.train(batch.groups, step, lr, timed)
            self._producer.mark_trained(batch)
            with timed("update_weights"):
                await self._workers.publish_weights(step)
            await dump_groups(self._settings.rollout_data_dir, step, batch.groups)
        fates, kl_coef = self._producer.ledger.fates, self._consumer.kl_coef
        self._state = dataclasses.replace(self._state, step=step, fates=fates, kl_coef=kl_coef)
        metrics |= batch.metrics | timed.metrics | {"timing_s/reward": max(group.reward_s for group in batch.groups)}
        return {"training/global_step": step} | metrics | of_speed(metrics, 1) | await self._workers.memory_metrics()

    async def _close_step(self, metrics: Metrics) -> None:
        """Validates, saves and logs, as far as each is due and not yet done."""
        metrics = self._logged() | metrics
        try:
            if self._is_validation_due() and core_score(metrics) is None:
                metrics |= await self._stop.unless_stopped(self._validate()) or {}
        except (RewardError, Starved):
            await self._record(metrics, must_save=True)
            raise
        await self._record(metrics, must_save=self._stop.signal_number is not None)
        if (number := self._stop.signal_number) is not None:
            await self._record(self._logged(), must_save=True)
            name, step = signal.Signals(number).name, self._state.step
            raise Interrupted(f"Stopped by {name} after step {step}. Run the same command to go on.", number)

    async def _validate(self) -> Metrics:
        assert self._job.validation is not None
        timed = Stopwatch()
        with timed("testing"):
            groups = await generate_validation(self._job.validation, self._workers, self._settings.stall_timeout_s)
        await dump_groups(self._settings.validation_data_dir, self._state.step, groups)
        await self._console.remember_samples(groups)
        return validation_metrics(groups) | timed.metrics

    async def _record(self, metrics: Metrics, must_save: bool) -> None:
        """Logs between writing a checkpoint and committing it, so that no checkpoint is ahead of the log."""
        step, timed = self._state.step, Stopwatch()
        is_scheduled = _is_multiple(step, self._settings.save_freq)
        is_overdue = time.monotonic() - self._saved_at >= self._settings.recovery_interval_s
        is_due = must_save or is_scheduled or is_overdue or step >= self._last_step
        if not is_due or step == 0 or step in checkpoint_folders(self._folder.path):
            self._log(metrics)
            return
        writer = CheckpointWriter(self._folder.path, self._state)
        with writer.explain_failure():
            with timed("save_checkpoint"):
                writer.folder.mkdir()
                writer.seal(await self._workers.save(writer.folder))
            self._log(metrics | timed.metrics)
            writer.commit(is_scheduled, core_score(metrics))
        self._saved_at = time.monotonic()
        prune(self._folder.path, self._settings.max_actor_ckpt_to_keep)

    def _log(self, metrics: Metrics) -> None:
        if metrics != self._logged():
            self._folder.record(self._state.step, metrics)
            self._console.log(self._state.step, metrics)

    def _logged(self) -> Metrics:
        """What the log already says of the current step."""
        line = dict(self._folder.last_metrics)
        return line if line.pop("step", None) == self._state.step else {}

    def _is_validation_due(self) -> bool:
        step = self._state.step
        if self._job.validation is None or step == 0:
            return self._job.validation is not None and self._settings.val_before_train
        return step >= self._last_step or _is_multiple(step, self._settings.test_freq)

    def _end_early(self) -> None:
        if self._state.step == 0:
            raise Starved(
                "The prompts ran out before one step had its groups: nearly all were filtered as uniform, or their "
                "rewards failed. Check the reward, or lower data.train_batch_size."
            )
        logger.info("The prompts ran out after step %d. For more steps, raise trainer.total_epochs.", self._state.step)
        self._last_step = self._state.step


def _is_multiple(step: int, period: int | None) -> bool:
    return period is not None and step % period == 0
