"""What runs inside a reward process.

It reads pickles from its standard input: first the function's spec and the timeout, then `(call id, responses)`.
It writes JSON lines to a pipe of their own, which no `print` can reach: first `{"is_async", "description"}` or
`{"fatal"}`, then `{"id", "verdicts"}`. asyncio is imported only for functions that need it, as it would add half to a
process's memory.
"""

import functools
import inspect
import json
import os
import pickle
from typing import Any, ClassVar, Protocol

from verl_like.errors import RewardError
from verl_like.rewards.verdicts import Verdict, describe_exception, describe_timeout

_TICKS_PER_TIMEOUT = 20

Responses = list[dict[str, Any]]


class Function(Protocol):
    """What a process serves: a reward function, or the turns of an environment."""

    is_async: bool
    description: Any
    """JSON, for the parent."""

    def __call__(self, responses: Responses) -> Any: ...

    def read(self, result: Any, num_responses: int) -> list[Verdict]: ...


class Spec(Protocol):
    title: ClassVar[str]

    def load(self) -> Function: ...


class _Channel:
    def __init__(self, results_fd: int) -> None:
        os.set_inheritable(results_fd, False)
        self._results = os.fdopen(results_fd, "w")
        self._requests = os.fdopen(os.dup(0), "rb")
        # A reward, or a program that it starts, must not eat requests by reading its input.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def receive(self) -> Any:
        try:
            return pickle.load(self._requests)
        except EOFError:
            os._exit(0)

    def send(self, **message: Any) -> None:
        try:
            print(json.dumps(message), file=self._results, flush=True)
        except BrokenPipeError:
            os._exit(0)


def main(results_fd: int) -> None:
    channel = _Channel(results_fd)
    spec, timeout_s = channel.receive()
    try:
        function = spec.load()
    except RewardError as error:
        channel.send(fatal=str(error))
    except BaseException as error:
        cause = describe_exception(error)
        channel.send(fatal=f"{spec.title} could not be loaded: {cause}. Fix its code or install what it needs.")
    else:
        channel.send(is_async=function.is_async, description=function.description)
        if function.is_async:
            _event_loop().run_until_complete(_serve_overlapping(function, channel, timeout_s))
        else:
            _serve_in_turn(function, channel)


@functools.cache
def _event_loop() -> Any:
    """One loop for all calls, because HTTP clients stay bound to the loop that first used them."""
    import asyncio

    return asyncio.new_event_loop()


def _serve_in_turn(function: Function, channel: _Channel) -> None:
    while True:
        call_id, responses = channel.receive()
        try:
            result = function(responses)
            if inspect.isawaitable(result):  # A lambda around an async function.
                result = _event_loop().run_until_complete(result)
            verdicts = function.read(result, len(responses))
        except BaseException as error:
            verdicts = [describe_exception(error)] * len(responses)
        channel.send(id=call_id, verdicts=verdicts)


async def _serve_overlapping(function: Function, channel: _Channel, timeout_s: float) -> None:
    import asyncio

    async def call(responses: Responses) -> list[Verdict]:
        try:
            result = function(responses)
            result = await result if inspect.isawaitable(result) else result
            return function.read(result, len(responses))
        except BaseException as error:
            return [describe_exception(error)] * len(responses)

    async def answer(call_id: int, responses: Responses) -> None:
        task = asyncio.create_task(call(responses))
        # Time is counted in ticks, so a neighbour that blocks the loop costs this call one tick and not its deadline.
        # Blocking for too long, or ignoring the cancellation, is for the parent to end.
        for _ in range(_TICKS_PER_TIMEOUT):
            await asyncio.wait([task], timeout=timeout_s / _TICKS_PER_TIMEOUT)
            if task.done():
                channel.send(id=call_id, verdicts=task.result())
                return
        task.cancel()
        await asyncio.wait([task])
        channel.send(id=call_id, verdicts=[describe_timeout(timeout_s)] * len(responses))

    running: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
    while True:
        answering = asyncio.create_task(answer(*await asyncio.to_thread(channel.receive)))
        running.add(answering)
        answering.add_done_callback(running.discard)
