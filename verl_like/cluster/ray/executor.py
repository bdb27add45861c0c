"""Connects, reserves devices, and starts sets of workers on them."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from verl_like.cluster.hardware import (
    count_accelerators,
    detect_gpu_target,
    find_device,
    users_environment,
    with_detected_target,
)
from verl_like.cluster.ray import placement
from verl_like.cluster.ray.actor import Setup
from verl_like.cluster.ray.connection import connect, is_private
from verl_like.cluster.ray.placement import Demand, Slot
from verl_like.cluster.ray.workers import RayWorkers
from verl_like.config.load import with_target
from verl_like.config.plan import Device, Layout
from verl_like.config.schema import Config
from verl_like.controller.workers import Workers
from verl_like.errors import ConfigError, RunError, WorkerFailure
from verl_like.job import Job
from verl_like.rollout.user_code import UserCode

logger = logging.getLogger(__name__)

WORKER_ENVIRONMENT = {
    "THP_MEM_ALLOC_ENABLE": "1",  # Ray imports PyTorch in a worker before this package can set it
    "RAY_worker_niceness": "0",  # with Ray's 15, a worker gets 3% of a core that it shares with a busy program
}
PROCESS_START_S = 45


class RayExecutor:
    def __init__(
        self,
        config: Config,
        local_per_node: int,
        code: UserCode | None,
        environment: dict[str, str],
        private: bool,
    ) -> None:
        self.config, self._code, self._is_private = config, code, private
        self._environment = (
            {name: os.environ.get(name, value) for name, value in WORKER_ENVIRONMENT.items()}
            | users_environment(config.target)
            | environment
        )
        trainer, rollout = config.trainer, config.rollout
        gpus = [count for count in placement.devices_by_node("GPU") if count]
        resource = str(config.target.ray_resource)
        engines = Demand(resource, rollout.nnodes or 1, rollout.n_gpus_per_node or 0)
        per_node = trainer.n_gpus_per_node or (local_per_node if private else 1)
        if trainer.n_gpus_per_node is None and resource == "GPU" and gpus and not private:
            shares_machines = len(gpus) < trainer.nnodes + engines.nnodes
            per_node = max(min(gpus) - shares_machines * engines.per_node, 1)
        self._demands = [Demand(resource, trainer.nnodes, per_node), *([engines] if engines.per_node else [])]
        self._slots: list[list[Slot]] = []
        self._reserve()
        try:
            self._check_processes_start()
            device = self._survey(per_node + engines.per_node)
        except BaseException:
            self.release()
            raise
        self.layout = Layout(device, trainer.nnodes, per_node, engines.nnodes * engines.per_node)
        self._has_started = False

    @contextlib.asynccontextmanager
    async def workers(self, job: Job) -> AsyncIterator[Workers]:
        if self._has_started:  # a machine may be gone
            self.release()
            self._reserve()
        setup = Setup(job.config, job.memory, job.layout.device, job.files.identity, self._code, str(Path.cwd()))
        workers = RayWorkers(setup, self._slots[0], self._slots[1] if self._slots[1:] else [], self._environment)
        try:
            try:
                await workers.start()
            except WorkerFailure as failure:
                if self._has_started:
                    raise
                raise RunError(str(failure)) from failure  # it has never worked, so trying again would not help
            self._has_started = True
            yield workers
        finally:
            workers.kill()

    def release(self) -> None:
        slots, self._slots = self._slots, []
        placement.release(slots)

    def _reserve(self) -> None:
        self._slots = placement.reserve(self._demands, self._is_private, self.config.trainer.scale_up_timeout_s)

    def _check_processes_start(self) -> None:
        """Ray would try for ever to start a worker process that dies before it can report."""
        # A job's runtime environment may have packages to install on each machine.
        installs = any(ray.get_runtime_context().runtime_env.get(tool) for tool in ("pip", "uv", "conda"))
        timeout_s = self.config.trainer.scale_up_timeout_s if installs else PROCESS_START_S
        trial = ray.remote(lambda: None)
        trials = [
            trial.options(**slot.options(self._environment)).remote()
            for slot in {s for slots in self._slots for s in slots}
        ]
        try:
            ray.get(trials, timeout=timeout_s)
        except ray.exceptions.RayError as error:
            raise RunError(
                f"Ray did not start a worker process within {timeout_s:g} s; see raylet.err in its logs. {error}"
            ) from error

    def _survey(self, workers_on_machine: int) -> Device:
        """The controller's machine may have none of the devices."""
        slot = self._slots[0][0]
        if self._is_private or (slot.resource == "CPU" and slot.node == ray.get_runtime_context().get_node_id()):
            return find_device(self.config, workers_on_machine)
        task: Any = ray.remote(max_calls=1)(find_device).options(**slot.options(self._environment))
        try:
            return ray.get(task.remote(self.config, workers_on_machine), timeout=self.config.trainer.stall_timeout_s)
        except ray.exceptions.RayError as error:
            raise RunError(
                f"Cannot run on the first training machine: {str(error).strip().splitlines()[-1]}"
            ) from error


@contextlib.contextmanager
def open_ray_executor(config: Config, local_per_node: int, code: UserCode | None) -> Iterator[RayExecutor]:
    """`local_per_node` is the number of learners if this machine is all there is."""
    private, num_workers = is_private(), local_per_node + (config.rollout.n_gpus_per_node or 0)
    if private:
        config = with_detected_target(config)
        _check_fits_one_machine(config, num_workers)
    with connect(num_workers) as environment:
        if config.hardware == "auto":
            config = with_target(config, _detect_on_cluster(config.trainer.scale_up_timeout_s))
        executor = RayExecutor(config, local_per_node, code, environment, private)
        try:
            yield executor
        finally:
            executor.release()


def _detect_on_cluster(timeout_s: float) -> str:
    node = next((node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")), None)
    if node is None:
        logger.warning("The cluster has no GPUs now, so this runs on CPUs. To wait for GPUs, set hardware=nvidia.")
        return "cpu"
    there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    task: Any = ray.remote(max_calls=1)(detect_gpu_target).options(num_cpus=0, scheduling_strategy=there)
    try:
        return ray.get(task.remote(), timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise RunError(f"Cannot tell the cluster's hardware: {str(error).strip().splitlines()[-1]}") from error


def _check_fits_one_machine(config: Config, num_workers: int) -> None:
    if (nnodes := max(config.trainer.nnodes, config.rollout.nnodes or 1)) > 1:
        raise ConfigError(
            f"The run needs {nnodes} machines, and there is no cluster to join. Set RAY_ADDRESS, or submit a job."
        )
    if find_device(config).type != "cpu" and num_workers > (found := count_accelerators(config.target)):
        raise ConfigError(
            f"The run needs {num_workers} GPUs, and this machine has {found}. Lower trainer.n_gpus_per_node."
        )
