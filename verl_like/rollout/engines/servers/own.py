"""A server that we start. It listens on loopback, obeys only its key, and ends with this process."""

import asyncio
import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from verl_like.errors import ConfigError, WorkerFailure
from verl_like.processes import GuardedProcess
from verl_like.rollout.engines.base import Generation, Request
from verl_like.rollout.engines.servers.api import Api, Bucket
from verl_like.rollout.engines.servers.engine import ABORT_DEADLINE_S, ServerEngine
from verl_like.rollout.engines.servers.installs import interpreter
from verl_like.rollout.engines.servers.plan import ServerPlan
from verl_like.rollout.engines.servers.sglang import SGLang
from verl_like.rollout.engines.servers.vllm import Vllm
from verl_like.weights.adapters import AdapterStore

APIS: dict[str, type[Api]] = {"vllm": Vllm, "sglang": SGLang}
# The learner's choice of interface must not reach the server, whose ranks share one machine.
_PRIVATE = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "DO_NOT_TRACK": "1"}


class OwnServer(ServerEngine):
    def __init__(self, plan: ServerPlan, devices: Sequence[torch.device]) -> None:
        """`devices` are the server's, as this process numbers them."""
        config, key = plan.config, secrets.token_hex(32)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        api = APIS[config.rollout.name](f"http://127.0.0.1:{port}", key, config.trainer.stall_timeout_s)
        super().__init__(api, plan)
        self._devices, self._released = devices, list[str]()
        self._is_updating = False
        self._scratch = Path(tempfile.mkdtemp(prefix="verl_like-"))
        self._adapters = plan.adapter_config and AdapterStore(self._scratch, "policy", plan.adapter_config, plan.form)
        options, environment = api.launch(plan, key, self._scratch)
        options |= {"host": "127.0.0.1", "port": port} | user_options(plan)
        threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // len(devices), 1))}
        python = interpreter(config.rollout)
        # Engines run their environment's tools, such as ninja, by name.
        environment |= {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(self._scratch)}
        with (self._scratch / "log").open("wb") as log:
            self.process = GuardedProcess(
                [python, "-m", *api.MODULE.split(), *api.arguments(options)],
                threads | dict(os.environ) | _PRIVATE | environment,
                str(self._scratch),
                grace_s=10,  # to give back its shared memory
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    async def start(self) -> None:
        timeout_s = self._plan.config.trainer.stall_timeout_s
        deadline = time.monotonic() + timeout_s
        with self._explaining():
            while self.process.child.poll() is None:
                with contextlib.suppress(WorkerFailure):
                    return await self.api.check_health(timeout_s=30)
                if time.monotonic() > deadline:
                    raise WorkerFailure(f"{self.api.name} did not start in trainer.stall_timeout_s={timeout_s:g} s.")
                await asyncio.sleep(0.25)
            raise WorkerFailure(f"{self.api.name} exited with code {self.process.child.returncode} as it started.")

    async def close(self) -> None:
        self.process.kill()
        await self.api.disconnect()

    async def generate(self, request: Request) -> Generation:
        with self._explaining():
            return await super().generate(request)

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        was_awake = self._is_awake
        with self._explaining():
            await self._come_to_rest()
            # K/V memory comes back last, so that there is room to gather the weights.
            await self._take_back("weights")
            if self._adapters:
                await self._swap_adapter(self._adapters, self._adapters.publish(weights, version))
            elif self._plan.free_share is None:
                await self._load_through_files(self._plan.form.buckets(weights))
            else:
                await self._load_through_memory(self._plan.form.buckets(weights))
        self._version = version
        if was_awake:
            await self.wake()

    async def sleep(self) -> None:
        with self._explaining():
            await self._come_to_rest()
            if self._plan.sleeps and not self._released:
                await self.api.sleep(keeps_weights=not self._plan.trains_everything)
                self._released = ["weights", "kv_cache"]

    async def wake(self) -> None:
        with self._explaining():
            await self._take_back("weights")
            await self._take_back("kv_cache")
        await super().wake()

    async def _come_to_rest(self) -> None:
        """No request runs after this, so the caches stay empty."""
        await super().sleep()
        deadline = time.monotonic() + ABORT_DEADLINE_S
        while not (self._released or self._is_updating) and not await self.api.flush_cache():
            if time.monotonic() > deadline:
                raise WorkerFailure(f"{self.api.name} did not clear its prefix cache within {ABORT_DEADLINE_S} s.")
            await self.api.abort([])  # requests that we cancelled may still be running
            await asyncio.sleep(0.05)

    async def _take_back(self, part: str) -> None:
        if part in self._released:
            await self.api.wake(part)
            self._released.remove(part)

    async def _swap_adapter(self, store: AdapterStore, name: str) -> None:
        if name != self._adapter:
            await self.api.load_adapter(name, str(self._scratch / name))
            if self._adapter is not None:
                await self.api.unload_adapter(self._adapter)
            self._adapter = name
            store.clear(keep={name})

    async def _load_through_files(self, buckets: Iterable[Bucket]) -> None:
        (folder := self._scratch / "weights").mkdir()
        try:
            for number, bucket in enumerate(buckets):
                save_file(bucket, folder / f"model-{number:05}.safetensors")
            await self.api.load_files(folder)
        finally:
            shutil.rmtree(folder)

    async def _load_through_memory(self, buckets: Iterable[Bucket]) -> None:
        if not self._is_updating:  # or the last broadcast broke off, and this one takes its place
            await self.api.begin_update()
            self._is_updating = True
        for bucket in buckets:
            copies = [{name: weight.to(device) for name, weight in bucket.items()} for device in self._devices]
            await self.api.load_memory(copies)
        await self.api.end_update()
        self._is_updating = False

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except WorkerFailure as error:
            log = self._scratch / "log"
            if "Its log ends" in str(error) or not log.exists():
                raise
            with log.open("rb") as stream:
                stream.seek(max(log.stat().st_size - 100_000, 0))
                lines = stream.read().decode(errors="replace").splitlines()
            # The cause is in the first process to fail, and the others' tracebacks follow it.
            causes = dict.fromkeys(line[:400] for line in lines[:-8] if "Error: " in line)
            shown = "\n  ".join([*list(causes)[-4:], *(line[:400] for line in lines[-8:])])
            raise WorkerFailure(f"{error} Its log ends:\n  {shown}\n") from error


def user_options(plan: ServerPlan) -> dict[str, object]:
    name = plan.config.rollout.name
    options = {key.replace("-", "_"): value for key, value in getattr(plan.config.rollout.engine_kwargs, name).items()}
    if reserved := sorted(options.keys() & set(APIS[name].RESERVED)):
        raise ConfigError(
            f"rollout.engine_kwargs.{name}.{reserved[0]} cannot be set: the run depends on its own value. Remove it; "
            "a server's size is rollout.tensor_model_parallel_size."
        )
    return options
