"""`rollout.servers`: learners of any executor, with stock servers in the place of engines."""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import re
import secrets
from collections.abc import AsyncIterator
from typing import Any, cast

from verl_like.cluster.router import Router
from verl_like.config.schema import Config
from verl_like.controller.workers import Executor, Workers
from verl_like.errors import ConfigError, RunError
from verl_like.job import Job
from verl_like.records import Group
from verl_like.rollout.engines.servers.plan import plan_server
from verl_like.rollout.engines.servers.stock import StockServer, how_to_start
from verl_like.rollout.episodes import GroupTask, RolloutWorker
from verl_like.rollout.user_code import UserPools
from verl_like.storage import as_path, write_atomically
from verl_like.weights.adapters import AdapterStore

logger = logging.getLogger(__name__)


class StockExecutor:
    def __init__(self, learners: Executor, config: Config, pools: UserPools) -> None:
        self._learners, self._pools, self.config = learners, pools, learners.config
        self.layout = dataclasses.replace(learners.layout, num_engines=len(config.rollout.servers))

    @contextlib.asynccontextmanager
    async def workers(self, job: Job) -> AsyncIterator[Workers]:
        workers = StockWorkers(job, self._pools)
        try:
            await workers.check_servers()
            async with self._learners.workers(job) as workers.learners:
                yield cast(Workers, workers)
        finally:
            await workers.close()


class StockWorkers:
    """Generation and rewards run in the controller's process."""

    learners: Workers

    def __init__(self, job: Job, pools: UserPools) -> None:
        config, files = job.config, job.files
        self._plan = plan = plan_server(config, files, job.memory)
        assert config.rollout.adapter_dir is not None and plan.adapter_config is not None
        try:
            folder = as_path(config.rollout.adapter_dir)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot use rollout.adapter_dir: {error}") from error
        self._store = AdapterStore(folder, _run_name(config), plan.adapter_config, plan.form)
        servers = [StockServer(url, plan, self._store, self._route) for url in config.rollout.servers]
        self._rollouts = {s: RolloutWorker(s, pools, files, config) for s in servers}
        self._router: Router[StockServer] = Router(lambda server, task: self._rollouts[server].run_group(task))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.learners, name)

    async def check_servers(self) -> None:
        await asyncio.gather(*(server.start() for server in self._rollouts))
        if len(absences := [server.absence for server in self._rollouts if server.absence]) == len(self._rollouts):
            raise ConfigError(f"None of rollout.servers answers. {absences[0]}\n{how_to_start(self._plan)}")
        for absence in absences:
            logger.warning("%s It gets work once it does.", absence)

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._rollouts))
        await self._clear(keep=set())

    async def run_group(self, task: GroupTask) -> Group:
        return await self._router.run_group(task)

    async def publish_weights(self, version: int) -> None:
        weights = await self.learners.trained_weights()
        # vLLM reads an adapter again when it has had to make room for another.
        in_use = {name for server in self._rollouts for name in server.adapters_in_use}
        await self._clear(keep=in_use)
        for server in self._rollouts:
            await server.load_weights(weights, version)
            await server.wake()

    async def _clear(self, keep: set[str]) -> None:
        with contextlib.suppress(RunError):  # the next update, or the next start, tries again
            await asyncio.to_thread(self._store.clear, keep)

    def _route(self) -> None:
        for server in self._rollouts:
            if server.is_serving:
                self._router.add(server, server.max_num_seqs / self._plan.config.rollout.n)
            else:
                self._router.remove(server)
        if all(faults := [server.fault for server in self._rollouts]):
            self._router.fail(cast(ConfigError, faults[0]))


def _run_name(config: Config) -> str:
    """The same after a restart, and not that of another run, even one with the same settings or a copied folder."""
    file = as_path(config.trainer.default_local_dir) / "adapter_salt"
    if not file.exists():
        write_atomically(file, secrets.token_hex(8))
    unique = hashlib.sha256(file.read_bytes() + bytes(file.resolve())).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', config.trainer.experiment_name)[:40]}-{unique}"
