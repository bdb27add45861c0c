"""A vLLM server that someone else runs, and may share with other runs. It only ever gets adapters.

One task keeps it in step: it checks the server, has it load each new adapter, and notices when it leaves or comes back.
Running requests go on under the old adapter until the new one is there, and new ones wait for it.
"""

import asyncio
import contextlib
import logging
import os
import shlex
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from packaging.version import InvalidVersion, Version
from torch import Tensor

from verl_like.errors import ConfigError, RunError, WorkerFailure
from verl_like.rollout.engines.base import Generation, Request
from verl_like.rollout.engines.servers.api import Refused
from verl_like.rollout.engines.servers.engine import ServerEngine
from verl_like.rollout.engines.servers.installs import TESTED, warn_if_untested
from verl_like.rollout.engines.servers.plan import ServerPlan
from verl_like.rollout.engines.servers.vllm import CONTROL_CALLS, Vllm
from verl_like.weights.adapters import AdapterStore

logger = logging.getLogger(__name__)

POLL_S, SILENCE_S, MOUNT_LAG_S = 1.0, 60.0, 180.0
BUCKET_RETRIES_S = (1, 10, 60, 120)


class StockServer(ServerEngine):
    def __init__(self, url: str, plan: ServerPlan, store: AdapterStore, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `is_serving` or `fault` may have changed."""
        super().__init__(Vllm(url, os.environ.get("VLLM_API_KEY"), SILENCE_S), plan)
        self._store, self._on_change = store, on_change
        self._folder = PurePosixPath(plan.config.rollout.server_adapter_dir or str(store.folder))
        self._failure = WorkerFailure(f"{self.api.name} has not been checked.")
        self.max_num_seqs = 0
        self.fault: ConfigError | None = None
        """What someone must put right before it can serve."""
        self._adapters: set[str] = set()  # those of this run that it has loaded
        self._loading: str | None = None
        self._pause_s = POLL_S
        self._keeper: asyncio.Task[None] | None = None
        self._last_change: asyncio.Future[None] | None = None

    @property
    def is_serving(self) -> bool:
        return self._failure is None and bool(self._adapters)

    @property
    def adapters_in_use(self) -> set[str]:
        return self._adapters | set(filter(None, [self._adapter, self._loading]))

    @property
    def absence(self) -> RunError | None:
        return self._failure

    async def start(self) -> None:
        """Raises if the server answers and is set up wrong. One that is silent may still come."""
        try:
            await self._join()
        except WorkerFailure as failure:
            self._failure = failure
        self._keeper = asyncio.create_task(self._keep_in_step())

    async def close(self) -> None:
        self._is_awake, self._adapter = False, None
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
            with contextlib.suppress(RunError, asyncio.TimeoutError):
                await asyncio.wait_for(self._drop_all_adapters(), 10)
        await self.api.disconnect()

    async def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Returns before the server has them, so that training need not wait for a slow mount."""
        weights = list(weights)
        for pause_s in (*BUCKET_RETRIES_S, None):
            try:
                name = await asyncio.to_thread(self._store.publish, weights, version)
                break
            except RunError as error:
                if pause_s is None or self._adapter is None:  # if it has never worked, it is not a passing fault
                    raise
                logger.warning("%s Trying again.", error)
                await asyncio.sleep(pause_s)
        self._adapter, self._version = name, version
        self._notify()

    @property
    def _is_open(self) -> bool:
        return self._is_awake and self._adapter in self._adapters

    def _notify(self) -> None:
        super()._notify()
        self._on_change()

    async def _extend(self, request: Request, generation: Generation) -> None:
        try:
            await super()._extend(request, generation)
            self._pause_s = POLL_S
        except (Refused, WorkerFailure) as error:
            if isinstance(error, Refused) and error.status != 404:  # which means that it restarted, without our adapter
                raise
            self._leave(error)
            raise WorkerFailure(str(error)) from error

    async def _keep_in_step(self) -> None:
        while True:
            changed = self._changed
            try:
                if self._failure is not None:
                    # One that is healthy and still fails every request must not take the same groups again and again.
                    await asyncio.sleep(self._pause_s)
                    await self._join()
                    self._pause_s = min(2 * self._pause_s, SILENCE_S)
                    logger.info("%s is here.", self.api.name)
                await self._load_newest()
                await self._drop_old_adapters()
                await self._check_awake()
            except RunError as error:
                self._leave(error)
                await self.api.disconnect()
            else:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(changed.wait(), POLL_S)

    async def _get(self, path: str, *fields: str) -> Any:
        reply = await self.api.call(path, method="GET")
        if not (isinstance(reply, dict) and reply.keys() >= set(fields)):  # such as a proxy's page
            raise WorkerFailure(f"{self.api.name} gave an answer to {path} that is not vLLM's.")
        return reply

    async def _check_awake(self) -> None:
        """/health would not tell."""
        if (await self._get("/is_sleeping", "is_sleeping"))["is_sleeping"]:
            raise WorkerFailure(f"{self.api.name} is paused or asleep.")

    async def _list_models(self) -> list[dict[str, Any]]:
        models = (await self._get("/v1/models", "data"))["data"]
        self._adapters = {model["id"] for model in models if self._store.owns(model["id"])}
        return models

    def _leave(self, error: RunError) -> None:
        is_new_fault = isinstance(error, ConfigError) and str(error) != str(self.fault)
        self.fault = error if isinstance(error, ConfigError) else self.fault
        if self._failure is None or is_new_fault:
            logger.warning("%s\nIts groups go to the other servers, or wait until it is back.", error)
            self._failure = WorkerFailure(str(error))
        self._notify()

    async def _join(self) -> None:
        try:
            warn_if_untested("vllm", Version((await self._get("/version", "version"))["version"]))
            about = await self._get("/server_info?config_format=json", "vllm_config")
            problems = list(_problems(about, await self._list_models(), self._plan))
            self.max_num_seqs = about["vllm_config"]["scheduler_config"]["max_num_seqs"]
        except Refused as refusal:
            causes = {401: "it wants a key: set VLLM_API_KEY here", 404: "it is not vLLM with VLLM_SERVER_DEV_MODE=1"}
            problems = [causes.get(refusal.status, str(refusal))]
        except (KeyError, TypeError, InvalidVersion) as error:
            problems = [f"its version does not describe itself as vLLM {TESTED['vllm']} does ({error!r})"]
        if problems:
            raise ConfigError(
                f"{self.api.name} cannot serve this run: {'; '.join(problems)}.\n{how_to_start(self._plan)}"
            )
        await self._check_awake()
        self._failure = None
        self._notify()

    async def _load_newest(self) -> None:
        """Stays with one until it is there: on a slow mount, the newest might never be."""
        name = self._loading = self._adapter
        deadline = time.monotonic() + MOUNT_LAG_S
        while name is not None and name not in self._adapters and self._failure is None:
            try:
                await self._change(self.api.load_adapter(name, str(self._folder / name)))
                self._adapters.add(name)
            except RunError as error:  # a folder that has half appeared fails in many ways
                await self._list_models()  # perhaps only the answer was lost
                if name not in self._adapters and time.monotonic() > deadline:
                    raise ConfigError(
                        f"{self.api.name} could not load an adapter from {self._folder} for {MOUNT_LAG_S:g} s. Check "
                        f"that rollout.adapter_dir is mounted there, or set rollout.server_adapter_dir. {error}"
                    ) from error
                await asyncio.sleep(0.25)
            if name in self._adapters:
                self._notify()

    async def _drop_old_adapters(self) -> None:
        if (newest := self._adapter) is not None and newest not in self._adapters:
            return
        self.fault = None
        for name in self._adapters - {newest}:
            await self._interrupt({id_ for id_, adapter in self._legs.items() if adapter == name})
            self._adapters.discard(name)
            await self._change(self.api.unload_adapter(name))

    async def _change(self, call: Awaitable[None]) -> None:
        """The server goes through with a call that we cancel, so `close` must see it to its end."""
        self._last_change = asyncio.ensure_future(call)
        await asyncio.shield(self._last_change)

    async def _drop_all_adapters(self) -> None:
        await asyncio.gather(*filter(None, [self._last_change]), return_exceptions=True)
        await self._list_models()
        await self._drop_old_adapters()


def how_to_start(plan: ServerPlan) -> str:
    options = Vllm.arguments(Vllm.model_options(plan) | {"max_loras": 4})
    variables = " ".join(f"{name}={value}" for name, value in CONTROL_CALLS.items())
    command = shlex.join(["vllm", "serve", str(plan.config.model.path), *options])
    return f"Start it like this, with a --host that only you can reach:\n  {variables} {command}"


def _problems(about: dict[str, Any], models: list[dict[str, Any]], plan: ServerPlan) -> Iterator[str]:
    wanted, rollout = Vllm.model_options(plan), plan.config.rollout
    model, lora = about["vllm_config"]["model_config"], about["vllm_config"]["lora_config"]
    # The same model may lie in another place on each machine.
    names = [name for card in models if not card["parent"] for name in (card["id"], card["root"])]
    if PurePosixPath(plan.files.path).name.lower() not in [PurePosixPath(name).name.lower() for name in names]:
        yield f"it serves {model['model']!r} (if that is the same model, say so with --served-model-name)"
    if model["max_model_len"] < wanted["max_model_len"]:
        yield f"its context is {model['max_model_len']} tokens, and the run needs {wanted['max_model_len']}"
    either_mode_fits = rollout.temperature == 1 and not rollout.truncates
    if model["logprobs_mode"] not in {wanted["logprobs_mode"], "raw_logprobs" if either_mode_fits else None}:
        yield f"its --logprobs-mode is {model['logprobs_mode']}"
    if plan.dtype == "float32" and "float32" not in model["dtype"]:
        yield f"it computes in {model['dtype']}, and model.dtype is float32"
    if model["quantization"]:
        yield "it is quantized"
    if (model["hf_overrides"] or {}) != plan.config_changes:
        yield "its --hf-overrides are not model.override_config"
    if lora is None or lora["max_lora_rank"] < wanted["max_lora_rank"]:
        yield "it has no --enable-lora" if lora is None else f"its --max-lora-rank is {lora['max_lora_rank']}"
    if not about["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        yield "VLLM_ALLOW_RUNTIME_LORA_UPDATING is not set"
