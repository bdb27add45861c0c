"""What happens between two steps: validation, the log and checkpoints."""

import asyncio
import contextlib

from verl_like.config.render import secrets_of
from verl_like.controller.checkpoints import TrainerState
from verl_like.controller.metrics import Metrics, Stopwatch
from verl_like.controller.run_folder import RunFolder
from verl_like.controller.saver import Saver
from verl_like.controller.signals import StopRequest
from verl_like.controller.tasks import cancel_all
from verl_like.controller.validation import core_score, generate_validation, validation_metrics
from verl_like.controller.workers import Workers
from verl_like.errors import RunError
from verl_like.job import Job
from verl_like.records import Group
from verl_like.tracking.console import Console
from verl_like.tracking.dumps import dump_groups
from verl_like.tracking.report.live import LiveReport
from verl_like.tracking.trackers import Trackers

LAST_SAVE_S = 60


class Recorder:
    def __init__(
        self,
        job: Job,
        workers: Workers,
        step: int,
        folder: RunFolder,
        console: Console,
        trackers: Trackers,
        report: LiveReport,
        stop: StopRequest,
    ) -> None:
        self._job, self._workers, self._folder, self._stop = job, workers, folder, stop
        self._console, self._trackers, self._report = console, trackers, report
        self._settings, self._secrets = job.config.trainer, secrets_of(job.config)
        self._saver = Saver(workers, folder.checkpoints, self._settings, step)
        self._validation: asyncio.Task[None] | None = None  # only async training leaves one running
        self._validated_step = (
            step if folder.last_metrics.get("step") == step and core_score(folder.last_metrics) is not None else None
        )

    @property
    def is_validating(self) -> bool:
        return self._validation is not None and not self._validation.done()

    def is_validation_due(self, step: int, is_last: bool) -> bool:
        if self._job.validation is None or step == self._validated_step:
            return False
        period = self._settings.test_freq
        return self._settings.val_before_train if step == 0 else is_last or bool(period and step % period == 0)

    async def finish_validation(self) -> None:
        """After this, the engines may get other weights."""
        if (validation := self._validation) is not None:
            await self._stop.unless_stopped(_finished(validation))
            await self._cancel_validation()
            self._validation = None

    def record_groups(self, step: int, groups: list[Group]) -> None:
        dump_groups(self._settings.rollout_data_dir, step, groups, self._secrets)
        self._report.add_samples("training", step, groups)

    async def close_step(self, state: TrainerState, metrics: Metrics, is_last: bool) -> None:
        """Does what is due and not yet done, so it may be called again for one step."""
        await self._saver.check()
        if not self.is_validating:
            await self.finish_validation()
        is_due = self.is_validation_due(state.step, is_last) and not self._stop.is_requested
        in_background = is_due and self._job.config.async_training.enable and not is_last
        if is_due and not in_background:
            try:
                metrics = metrics | (await self._stop.unless_stopped(self._validate(state.step)) or {})
            except Exception:
                self._log(state.step, metrics)
                raise
        await self._save_and_log(state, metrics, is_last)
        if in_background:
            self._validated_step = state.step
            self._saver.expect_score(state.step)
            self._validation = asyncio.create_task(self._validate_and_log(state.step))

    async def validate_only(self, step: int) -> None:
        await self._workers.publish_weights(step)
        self._log(step, await self._stop.unless_stopped(self._validate(step)) or {})
        self._stop.raise_if_requested("during validation")

    async def save_now(self, state: TrainerState) -> None:
        await self._cancel_validation()
        await self._save_and_log(state, {}, is_urgent=True)

    async def close(self) -> None:
        """On the way out, for whatever reason. A save that is under way may be the last good one."""
        await self._cancel_validation()
        # After a rank's failure the others may be stuck in a collective call, and never answer.
        with contextlib.suppress(RunError, asyncio.TimeoutError):
            await asyncio.wait_for(self._saver.finish(), LAST_SAVE_S)

    async def _save_and_log(self, state: TrainerState, metrics: Metrics, is_urgent: bool) -> None:
        """Logs between the start of a checkpoint and its commit, so that no checkpoint is ahead of the log."""
        timed, saves = Stopwatch(), self._saver.is_due(state.step, is_urgent)
        if saves:
            with timed("save_checkpoint"):
                await self._saver.begin(state.step, in_background=not is_urgent)
        self._log(state.step, metrics | timed.metrics)
        if saves:
            self._folder.flush_metrics()
            self._saver.commit_when_written(state, core_score(metrics))
        if is_urgent:
            await self._saver.finish()

    async def _validate(self, step: int) -> Metrics:
        assert self._job.validation is not None
        timed, self._validated_step = Stopwatch(), step
        with timed("testing"):
            groups = await generate_validation(self._job.validation, self._workers, self._job.config)
        dump_groups(self._settings.validation_data_dir, step, groups, self._secrets)
        self._console.remember_samples(groups)
        self._trackers.log_samples(step, groups)
        self._report.add_samples("validation", step, groups)
        return validation_metrics(groups) | timed.metrics

    async def _validate_and_log(self, step: int) -> None:
        self._log(step, metrics := await self._validate(step))
        self._saver.add_score(step, core_score(metrics))

    async def _cancel_validation(self) -> None:
        await cancel_all([self._validation] if self._validation else [])

    def _log(self, step: int, metrics: Metrics) -> None:
        if metrics:
            self._folder.record(step, metrics)
            self._console.log(step, metrics)
            self._trackers.log(step, metrics)
            self._report.refresh()


async def _finished(task: asyncio.Task[None]) -> None:
    await task
