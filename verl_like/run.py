"""Checks a job, starts its workers and runs it."""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from tqdm.contrib.logging import logging_redirect_tqdm

from verl_like.cluster.executors import open_executor, with_lasting_outputs
from verl_like.config.schema import Config
from verl_like.controller.checkpoints import checkpoint_folders
from verl_like.controller.evaluation import plan_evaluation
from verl_like.controller.resume import check_disk, find_start, last_step_of, run_identity
from verl_like.controller.run_folder import RunFolder
from verl_like.controller.signals import StopRequest
from verl_like.controller.supervisor import Supervisor
from verl_like.errors import RunError
from verl_like.job import prepare_job
from verl_like.rollout.user_code import UserCode, UserPools
from verl_like.tracking.console import Console
from verl_like.tracking.plan import describe
from verl_like.tracking.trackers import check_trackers_installed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    model: Path | None
    """The trained model's folder; None if the run was not to train."""
    metrics: dict[str, float]
    """The last line of `metrics.jsonl`."""


def run(config: Config, code: UserCode | None = None) -> Result:
    check_trackers_installed(config)
    config = with_lasting_outputs(config)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_messages())
        config, evaluated = plan_evaluation(config) if config.trainer.val_only else (config, None)
        folder = RunFolder(config)
        if not config.dry_run:
            stack.enter_context(folder.locked())
        pools = stack.enter_context(UserPools(config, code))
        config = pools.offer_tools(config)
        executor = stack.enter_context(open_executor(config, pools, code))
        job = prepare_job(executor.config, executor.layout)
        pools.check_template(job.train[0], job.files, config)
        pools.check(prompt for prompts in job.prompt_sets for prompt in prompts.one_for_each_truth())
        logger.info("%s", describe(job))
        identity = run_identity(job, pools.identity)
        state, checkpoint = (evaluated.state, evaluated) if evaluated else find_start(job, folder.checkpoints, identity)
        check_disk(job, folder.path, state, checkpoint is not None)
        if config.dry_run:
            return Result(None, {})

        stop = StopRequest()
        stack.enter_context(stop.on_signals())
        with contextlib.closing(Console(config.trainer, state.step, last_step_of(job, state))) as console:
            try:
                _run_to_end(Supervisor(executor, folder, console, stop).run(job, state, checkpoint))
            except RunError:
                _say_how_to_go_on(config, folder)
                raise
        console.summarize()
        if config.trainer.val_only:
            logger.info("The results are in %s.", folder.path)
            return Result(None, folder.last_metrics)
        logger.info("The trained model is in %s.", folder.final)
    return Result(folder.final, folder.last_metrics)


def _say_how_to_go_on(config: Config, folder: RunFolder) -> None:
    starts_over = config.trainer.resume_mode != "auto" or config.trainer.resume_from_path is not None
    if checkpoint_folders(folder.checkpoints):
        change = " with trainer.resume_mode=auto trainer.resume_from_path=null" if starts_over else ""
        logger.info("To go on from the last checkpoint, run the same command%s.", change)


def _run_to_end(coroutine: Coroutine[Any, Any, None]) -> None:
    if asyncio._get_running_loop() is None:
        asyncio.run(coroutine)
    else:  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, coroutine).result()


@contextlib.contextmanager
def _messages() -> Iterator[None]:
    """Shows our messages above the progress bar, and keeps other libraries' bars out of logs."""
    ours = logging.getLogger("verl_like")
    ours.setLevel(logging.INFO)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if not ours.hasHandlers():
        ours.addHandler(logging.StreamHandler())
    with logging_redirect_tqdm([ours]):
        yield
