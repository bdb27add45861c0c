"""Workers that compute nothing and replay a timing model, so that the real controller can be driven at any scale."""

import asyncio
import contextlib
import dataclasses
import heapq
import json
import pickle
import selectors
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from verl_like.algorithms.advantages import Returns
from verl_like.config.plan import Device, Layout, MemoryPlan, ModelShape
from verl_like.config.schema import Config
from verl_like.controller.resume import find_start
from verl_like.controller.run_folder import RunFolder
from verl_like.controller.signals import StopRequest
from verl_like.controller.supervisor import Supervisor
from verl_like.job import Job
from verl_like.learner.reports import PolicyStats, UpdateReport
from verl_like.records import Group, Outcome, Prompt, Reward
from verl_like.rollout.episodes import GroupTask
from verl_like.tracking.console import Console

SEVEN_B = ModelShape(7_600_000_000, 7_600_000_000, 28, 3584, 3584, 512, 18944, 152064, 28)


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int = 256
    median_response: float = 800
    log_deviation: float = 0.9
    """Response lengths are log-normal, up to the limit."""
    token_s: float = 0.02
    rows_per_engine: int = 128
    """An engine decodes this many responses at once, each at `token_s` a token."""
    train_tokens_per_s: float = 7000
    """On each learner."""
    weight_update_s: float = 1.0


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer in place of sleeping."""

    def __init__(self) -> None:
        self._now, self._num_threads, loop = 0.0, 0, self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout: float | None = None) -> Any:
                if loop._num_threads or timeout is None:
                    return super().select(timeout)
                loop._now += timeout
                return super().select(0)

        super().__init__(Selector())
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._now

    def run_in_executor(self, *call: Any) -> Any:
        """The clock stands still while a thread works."""
        self._num_threads += 1
        future = super().run_in_executor(*call)
        future.add_done_callback(lambda _: setattr(self, "_num_threads", self._num_threads - 1))
        return future


class Prompts:
    def __init__(self, count: int, length: int) -> None:
        self._count, self.longest, self._token_ids = count, length, tuple(range(1000, 1000 + length))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Prompt:
        return Prompt(self._token_ids, "", None, "simulated", {}, f"row {row}")


def sent(value: Any) -> Any:
    """What crosses to or from a real worker is pickled."""
    return pickle.loads(pickle.dumps(value))


class StandInLearner:
    def __init__(self, timing: Timing) -> None:
        self._timing, self._held = timing, {}

    async def receive(self, shares: list) -> list[int]:
        for share in sent(shares):
            self._held.setdefault(share.group_id, {}).update(
                {i: (s, share.payload[i]) for i, s in share.scores.items()}
            )
        return []

    async def compute_returns(self, ids: list[int], kl_coef: float) -> dict:
        held = ((id_, *item) for id_ in ids for item in self._held.get(id_, {}).items())
        return sent({(id_, index): Returns(score, n, score, 0.0, score, score) for id_, index, (score, n) in held})

    async def update(self, ids: list[int], *settings: Any) -> UpdateReport:
        groups = [self._held[id_] for id_ in ids if id_ in self._held]
        num_tokens = sum(length for group in groups for _, length in group.values())
        await asyncio.sleep((num_tokens + len(groups) * self._timing.prompt_tokens) / self._timing.train_tokens_per_s)
        return UpdateReport({}, num_tokens, 1.0)

    async def release(self, ids: list[int]) -> PolicyStats:
        for id_ in ids:
            self._held.pop(id_, None)
        return PolicyStats()

    async def _nothing(self, *arguments: Any) -> None:
        sent(arguments)

    begin_step = set_advantages = score_old = probe = _nothing


class StandInWorkers:
    def __init__(self, job: Job, timing: Timing) -> None:
        self._config, self._timing, self.num_replicas = job.config, timing, job.layout.num_learners
        self._learners = [StandInLearner(timing) for _ in range(self.num_replicas)]
        self._num_rows = (job.layout.num_engines or self.num_replicas) * timing.rows_per_engine
        self._rows_free_at = [0.0] * self._num_rows
        self.version = 0

    async def on_learners(self, call: Callable[[Any, int], Awaitable[Any]]) -> list[Any]:
        return await asyncio.gather(*(call(learner, index) for index, learner in enumerate(self._learners)))

    async def run_group(self, task: GroupTask) -> Group:
        task, timing, config, now = sent(task), self._timing, self._config, asyncio.get_running_loop().time()
        random, first_version = np.random.default_rng(task.id), self.version
        drawn = random.lognormal(np.log(timing.median_response), timing.log_deviation, config.rollout.n)
        lengths, end = drawn.clip(1, config.data.max_response_length).astype(int).tolist(), now
        for length in lengths:
            done = max(self._rows_free_at[0], now) + length * timing.token_s
            heapq.heapreplace(self._rows_free_at, done)
            end = max(end, done)
        await asyncio.sleep(end - now)
        outcomes = tuple(
            Outcome(Reward(score, {"score": score, "acc": score}), 0.0, "stop", length, first_version, self.version)
            for score, length in zip(random.random(len(lengths)).tolist(), lengths, strict=True)
        )
        return sent(Group(task.id, task.prompt, outcomes, lengths))

    async def publish_weights(self, version: int) -> None:
        await asyncio.sleep(self._timing.weight_update_s)
        self.version = version

    async def _nothing(self, *arguments: Any) -> dict:
        return {}

    begin_training = start_save = finish_save = load = export = memory_metrics = _nothing


@dataclass
class StandInExecutor:
    layout: Layout
    make_workers: Callable[[Job], Any]

    @contextlib.asynccontextmanager
    async def workers(self, job: Job) -> AsyncIterator[Any]:
        yield self.make_workers(job)


def simulate(
    config: Config,
    learners: int,
    engines: int,
    timing: Timing,
    *,
    make_workers: Callable[[Job, Timing], Any] = StandInWorkers,
    new_loop: Callable[[], asyncio.AbstractEventLoop] = VirtualTimeLoop,
    num_rows: int = 10**6,
    validation_rows: int = 0,
) -> list[dict[str, float]]:
    """Runs the real controller, and returns its metrics."""
    layout = Layout(Device("cuda", "simulated", 0, True), 1, learners, engines)
    prompts, validation = (
        Prompts(num_rows, timing.prompt_tokens),
        Prompts(validation_rows, timing.prompt_tokens) or None,
    )
    job = Job(
        config,
        None,
        prompts,
        validation,
        layout,
        SEVEN_B,
        MemoryPlan("bfloat16", 1, 1, False, timing.rows_per_engine, 0),
    )
    folder, executor = RunFolder(config), StandInExecutor(layout, lambda job: make_workers(job, timing))
    console = Console(config.trainer.model_copy(update={"logger": ()}), 0, 0)
    with folder.locked(), contextlib.closing(new_loop()) as loop:
        supervisor = Supervisor(executor, folder, console, StopRequest())
        loop.run_until_complete(supervisor.run(job, *find_start(job, folder.checkpoints, {})))
    return [json.loads(line) for line in Path(folder.path, "metrics.jsonl").read_text().splitlines()]


INSTANT = dataclasses.replace(Timing(), token_s=0, train_tokens_per_s=float("inf"), weight_update_s=0)
