"""Chooses where the workers run."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

from verl_like.cluster.hardware import count_accelerators, find_device, set_environment, with_detected_target
from verl_like.cluster.local import LocalExecutor
from verl_like.cluster.stock import StockExecutor
from verl_like.config.checks import needs_process_group
from verl_like.config.plan import Layout
from verl_like.config.schema import Config
from verl_like.config.schema.trainer import OUTPUT_FOLDERS
from verl_like.controller.workers import Executor
from verl_like.errors import ConfigError
from verl_like.rollout.user_code import UserCode, UserPools

JOB_OUTPUTS = "~/verl_like_runs"


@contextlib.contextmanager
def open_executor(config: Config, pools: UserPools, code: UserCode | None) -> Iterator[Executor]:
    with _open_for_learners(config, pools, code) as executor:
        yield StockExecutor(executor, config, pools) if config.rollout.servers else executor


@contextlib.contextmanager
def _open_for_learners(config: Config, pools: UserPools, code: UserCode | None) -> Iterator[Executor]:
    trainer, num_engines = config.trainer, (config.rollout.nnodes or 1) * (config.rollout.n_gpus_per_node or 0)
    here = with_detected_target(config)
    found = 1 if trainer.executor == "local" else count_accelerators(here.target)
    per_node = trainer.n_gpus_per_node or max(found - (num_engines if trainer.nnodes == 1 else 0), 1)
    needs_ray = (
        trainer.nnodes * per_node + num_engines > 1 or needs_process_group(config) or "RAY_ADDRESS" in os.environ
    )
    if config.dry_run or trainer.executor == "local" or (trainer.executor == "auto" and not needs_ray):
        set_environment(here.target)
        device = find_device(here, per_node + num_engines)
        yield LocalExecutor(here, Layout(device, trainer.nnodes, per_node, num_engines), pools)
        return
    if importlib.util.find_spec("ray") is None:
        raise ConfigError(
            "This layout needs Ray. Run `pip install '.[ray]'` in the checkout, or set trainer.executor=local."
        )
    from verl_like.cluster.ray.executor import open_ray_executor

    with open_ray_executor(config, per_node, code) as executor:
        yield executor


def with_lasting_outputs(config: Config) -> Config:
    """A Ray job runs in a copy of its working folder, which is deleted, and is a new one after any edit."""
    if "working_dir_files" not in Path.cwd().parts:
        return config
    keys = (*OUTPUT_FOLDERS, "resume_from_path")
    paths = {key: path for key in keys if (path := getattr(config.trainer, key)) and "://" not in path}
    moved = {key: str(Path(JOB_OUTPUTS).expanduser() / Path(path).expanduser()) for key, path in paths.items()}
    return config.changed(trainer=config.trainer.changed(**moved))
