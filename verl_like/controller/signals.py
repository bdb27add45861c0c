"""Orderly stops. A first signal asks the run to save and stop, and a second does what it would have done anyway.

Failing rewards and a step that cannot get its groups stop it the same way, since the weights are still sound.
"""

import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any, TypeVar

from verl_like.controller.tasks import cancel_all
from verl_like.errors import Interrupted, RewardError, RunError, Starved

T = TypeVar("T")


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._error: RunError | None = None
        self._wake: Callable[[], object] = lambda: None

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        is_main = threading.current_thread() is threading.main_thread()
        # One that is ignored, as under nohup, stays ignored.
        previous = {n: signal.getsignal(n) for n in numbers if is_main and signal.getsignal(n) != signal.SIG_IGN}

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler)

        def handle(number: int, frame: FrameType | None) -> None:
            restore()
            self.signal_number = number
            self._wake()
            with contextlib.suppress(OSError, RuntimeError):  # the terminal may be gone, or in mid-write
                print("\nStopping once the last step is saved. Another signal stops at once.", file=sys.stderr)

        for number in previous:
            signal.signal(number, handle)
        try:
            yield
        finally:
            restore()

    @property
    def is_requested(self) -> bool:
        return self.signal_number is not None or self._error is not None

    def raise_if_requested(self, when: str) -> None:
        if self._error is not None:
            raise self._error
        if (number := self.signal_number) is not None:
            raise Interrupted(f"Stopped by {signal.Signals(number).name} {when}.", number)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Abandons `work`, and returns None, as soon as a stop is requested."""
        task, loop = asyncio.create_task(work), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(task.cancel)
        try:
            if not self.is_requested:
                await asyncio.wait([task])
        finally:
            self._wake = lambda: None
            await cancel_all([task])
        try:
            return None if task.cancelled() else task.result()
        except (RewardError, Starved) as error:
            self._error = self._error or error
            return None
