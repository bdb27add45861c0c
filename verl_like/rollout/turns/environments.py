"""The user's tools and environment, as their process serves them.

A request names its episode by `key`. With `reply`, it asks for the next messages, and the first also has `start`, the
arguments of a new instance. With `wants_reward`, it ends the episode.
"""

import asyncio
import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from verl_like.errors import RewardError
from verl_like.rewards.loading import Code, asked_for, is_async
from verl_like.rewards.verdicts import Verdict, describe_exception, read_reward
from verl_like.rollout.turns.tools import MalformedCall, Tool, as_result, read_call

_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "prompt", "seed")
_NOT_TOOLS = ("respond", "reward", "close")
_MAX_ASKS_AFTER_END = 1000


class Description(NamedTuple):
    tool_names: list[str]
    has_state: bool
    gives_reward: bool
    schemas: list[dict[str, Any]]


@dataclass(frozen=True)
class EnvironmentSpec:
    title: ClassVar[str] = "A tool or environment"
    tools: tuple[Code, ...]
    environment: Code | None
    kwargs: dict[str, Any]
    max_result_length: int
    truncate_side: str
    has_reward_function: bool
    wants_schemas: bool = False

    def load(self) -> "Environments":
        return Environments(self)


class Environments:
    is_async = True

    def __init__(self, spec: EnvironmentSpec) -> None:
        self._spec = spec
        self._instances: dict[int, tuple[Any, ThreadPoolExecutor]] = {}
        self._locks: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()
        self._factory = factory = spec.environment.load() if spec.environment else None
        tools = [Tool(code.load()) for code in spec.tools]
        if spec.environment and factory:
            name, is_class = f"The environment {spec.environment.name}", inspect.isclass(factory)
            offered = _ARGUMENTS if is_class else ("reply", "ask", *_ARGUMENTS)
            if not is_class and not is_async(factory):
                raise RewardError(f"{name} must be a class or an `async def` function.")
            asked = asked_for(factory, name, offered, spec.kwargs, "rollout.multi_turn.environment_kwargs")
            self._parameters = set(offered) if "**" in asked else asked
            methods = inspect.getmembers(factory, lambda m: inspect.isroutine(m) and callable(m)) if is_class else []
            if "done" in dict(methods):
                raise RewardError(f"{name} has a method `done`, but that is the flag that ends an episode. Rename it.")
            tools += [Tool(method, factory, key) for key, method in methods if key[0] != "_" and key not in _NOT_TOOLS]
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise RewardError(f"Two tools have the same name: {', '.join(tool.name for tool in tools)}. Rename one.")
        gives_reward = factory is not None and (not inspect.isclass(factory) or hasattr(factory, "reward"))
        schemas = [tool.schema() for tool in tools] if spec.wants_schemas else []
        self.description: Any = Description(list(self._tools), factory is not None, gives_reward, schemas)

    async def __call__(self, responses: list[dict[str, Any]]) -> Verdict:
        (request,) = responses
        key = request["key"]
        if self._factory is None:
            return {"messages": await self._answer(None, None, request["reply"], request["calls"])}
        # A cancelled episode is ended in the middle of a turn, when its instance may be in use or not yet made.
        async with self._locks.setdefault(key, asyncio.Lock()):
            if "start" in request:
                self._instances[key] = await self._start(self._factory, request["start"])
            if key not in self._instances:
                return {"is_lost": True}
            if "reply" in request:
                return {"messages": await self._answer(*self._instances[key], request["reply"], request["calls"])}
            return await self._finish(*self._instances.pop(key), request["wants_reward"])

    def read(self, result: Verdict, num_responses: int) -> list[Verdict]:
        return [result]

    async def _start(self, factory: Callable[..., Any], offered: dict[str, Any]) -> tuple[Any, ThreadPoolExecutor]:
        # One thread an instance, so that it needs no locks and can hold such things as an SQLite connection.
        thread = ThreadPoolExecutor(1)

        def create(**further: Any) -> Any:
            arguments = {name: value for name, value in (offered | further).items() if name in self._parameters}
            return factory(**arguments | copy.deepcopy(self._spec.kwargs))

        return await _run(thread, create) if inspect.isclass(factory) else _Dialogue(create), thread

    async def _answer(
        self, instance: Any, thread: ThreadPoolExecutor | None, reply: str, calls: list[str]
    ) -> list[dict[str, str]]:
        tasks = [asyncio.create_task(self._call_tool(instance, thread, call)) for call in calls]
        await asyncio.gather(*tasks, return_exceptions=True)  # One that fails must not hide another that hangs.
        messages = [task.result() for task in tasks]
        if not calls and hasattr(instance, "respond"):
            text = await _run(thread, instance.respond, reply)
            if not isinstance(text, str | None):
                raise RewardError(f"the environment answered {text!r:.60}, which is neither text nor None")
            messages = [] if text is None else [{"role": "user", "content": text}]
        return [] if getattr(instance, "done", False) else messages

    async def _call_tool(self, instance: Any, thread: ThreadPoolExecutor | None, call: str) -> dict[str, str]:
        try:
            tool, arguments = read_call(call, self._tools)
        except MalformedCall as error:
            name, result = "error", f"Error: {error}"
        else:
            function = getattr(instance, tool.name) if tool.is_method else tool.function
            name, result = tool.name, await _run(thread if tool.is_method else None, function, **arguments)
        content = as_result(result, self._spec.max_result_length, self._spec.truncate_side)
        return {"role": "tool", "name": name, "content": content}

    async def _finish(self, instance: Any, thread: ThreadPoolExecutor, wants_reward: bool) -> Verdict:
        try:
            if not wants_reward or not hasattr(instance, "reward"):
                return {"reward": None}
            if not callable(instance.reward):
                return "the environment's `reward` must be a method, so keep its value under another name"
            if (result := await _run(thread, instance.reward)) is None and self._spec.has_reward_function:
                return {"reward": None}
            verdict = read_reward(result)
            return f"the environment's reward {verdict}" if isinstance(verdict, str) else {"reward": verdict}
        finally:
            if hasattr(instance, "close"):
                await _run(thread, instance.close)


class _Dialogue:
    """Gives an async function the shape of a class. The function runs only while a call waits for it."""

    def __init__(self, start: Callable[..., Any]) -> None:
        self._start = start
        self._task: asyncio.Task[None] | None = None
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()
        self._result: Any = None
        self._error: BaseException | None = None

    async def respond(self, reply: str | None) -> Any:
        self._replies.put_nowait(reply)
        self._task = self._task or asyncio.create_task(self._play())
        answer = await self._answers.get()
        if self._error is not None:
            raise self._error
        return answer

    async def reward(self) -> Any:
        for _ in range(_MAX_ASKS_AFTER_END):
            if self._task is not None and self._task.done():
                return self._result
            await self.respond(None)
        raise RewardError("the environment keeps asking after the episode's end. It must return once `ask` gives None")

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _ask(self, text: str) -> str | None:
        if not isinstance(text, str):
            raise RewardError(f"the environment asked {text!r:.60}, which is not text")
        self._answers.put_nowait(text)
        return await self._replies.get()

    async def _play(self) -> None:
        try:
            self._result = await self._start(reply=await self._replies.get(), ask=self._ask)
        except BaseException as error:  # It belongs to the call that waits.
            self._error = error
        self._answers.put_nowait(None)


async def _run(thread: ThreadPoolExecutor | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_async(function):
        with _contained():
            return await function(*args, **kwargs)
    try:
        call = functools.partial(_contained()(function), *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(thread or ThreadPoolExecutor(1), call)
    except asyncio.CancelledError:
        # Its time is up, but a thread cannot be stopped. The parent kills the process when we stay silent.
        await asyncio.Future()


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """A future cannot carry StopIteration, and the other two would end the loop, with the neighbours' episodes."""
    try:
        yield
    except (StopIteration, SystemExit, KeyboardInterrupt) as error:
        raise RewardError(describe_exception(error)) from None
