"""Runs the loop on a set of workers, and after a failure, on a new set from the last checkpoint."""

import contextlib
import dataclasses
import logging

from verl_like.controller.checkpoints import KEEP, Checkpoint, TrainerState, latest_checkpoint
from verl_like.controller.loop import Controller
from verl_like.controller.recorder import Recorder
from verl_like.controller.run_folder import RunFolder
from verl_like.controller.signals import StopRequest
from verl_like.controller.workers import Executor, Workers
from verl_like.errors import RunError, WorkerFailure
from verl_like.job import Job
from verl_like.tracking.console import Console
from verl_like.tracking.report.live import LiveReport
from verl_like.tracking.trackers import TrackedRun, Trackers

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, executor: Executor, folder: RunFolder, console: Console, stop: StopRequest) -> None:
        self._executor, self._folder, self._console, self._stop = executor, folder, console, stop
        self._owns_folder = False  # until it is rewound, its checkpoints may be another run's

    async def run(self, job: Job, state: TrainerState, checkpoint: Checkpoint | None) -> None:
        for restarts_left in reversed(range(job.config.trainer.max_restarts + 1)):
            try:
                return await self._attempt(job, state, checkpoint)
            except WorkerFailure as failure:
                self._stop.raise_if_requested("during a worker's failure")
                if not restarts_left:
                    raise RunError(
                        f"{failure}\nThe workers were restarted trainer.max_restarts={job.config.trainer.max_restarts} "
                        "times."
                    ) from failure
                latest = latest_checkpoint(self._folder.checkpoints) if self._owns_folder else None
                if latest is not None and latest.state.step > state.step:
                    state, checkpoint = latest.state, latest
                if failure.is_out_of_memory:
                    job = _with_less_memory(job)
                logger.warning("%s\nRestarting the workers from step %d.", failure, state.step)

    async def _attempt(self, job: Job, state: TrainerState, checkpoint: Checkpoint | None) -> None:
        async with contextlib.AsyncExitStack() as stack:
            workers = await self._stop.unless_stopped(self._start(stack, job, checkpoint))
            self._stop.raise_if_requested("while the workers started")
            assert workers is not None
            trainer = job.config.trainer
            # What is in the folder is this run's past only if the checkpoint came from there.
            is_own = checkpoint is not None and checkpoint.folder.resolve().parent == self._folder.checkpoints.resolve()
            self._folder.rewind(state.step if is_own else None)
            if checkpoint and is_own and trainer.resume_from_path and not self._owns_folder:
                (checkpoint.folder / KEEP).touch()
            self._owns_folder = True

            redone = state.step + 1 if is_own else 0
            trackers = stack.enter_context(
                Trackers(TrackedRun(job.config, self._folder.run_id(), self._folder.path, redone))
            )
            last_logged = self._folder.last_metrics.get("step", -1)
            report = stack.enter_context(LiveReport(job.config, self._folder.path, last_logged))
            recorder = Recorder(job, workers, state.step, self._folder, self._console, trackers, report, self._stop)
            if trainer.val_only:
                return await recorder.validate_only(state.step)
            controller = Controller(job, workers, state, recorder, self._stop)
            await controller.run()
            if controller.state.step == state.step:
                logger.warning("The run had already finished, at step %d, so nothing was trained.", state.step)
            if not self._folder.has_final(controller.state.step):
                with self._folder.writing_final(controller.state.step) as final:
                    await workers.export(str(final))

    async def _start(self, stack: contextlib.AsyncExitStack, job: Job, checkpoint: Checkpoint | None) -> Workers:
        workers = await stack.enter_async_context(self._executor.workers(job))
        if checkpoint is not None:
            await workers.load(str(checkpoint.folder), checkpoint.tensor_files)
        return workers


def _with_less_memory(job: Job) -> Job:
    plan, longest = job.memory, job.train.longest + job.config.data.max_response_length
    budget = max(plan.token_budget // 2, 1)
    recompute = plan.recompute or budget * plan.sequence_parallel_size < longest
    logger.warning("Out of memory; packs will have %d tokens%s.", budget, ", with recomputation" * recompute)
    return dataclasses.replace(job, memory=dataclasses.replace(plan, token_budget=budget, recompute=recompute))
