"""Hands calls to reward processes and holds them to their deadlines.

This runs in a thread of its own, because model compute blocks the event loop for minutes. The thread alone touches
the workers. It sleeps on their pipes until the nearest deadline; `submit` and `close` wake it through another pipe.
It ends on `close` or when the function cannot be loaded, and then fails every call that is left.
"""

import contextlib
import itertools
import os
import pickle
import selectors
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from verl_like.errors import RewardError
from verl_like.rewards.process import RewardProcess
from verl_like.rewards.verdicts import Verdict, describe_timeout
from verl_like.rewards.worker import Spec

MIN_STARTUP_TIMEOUT_S = 120.0
_OVERLAPPING_CALLS = 32
_CANCEL_GRACE_S = 1.0
"""A worker cancels a late async call by itself, which spares the other calls in it. This is its time to do so."""


class SharedFailure(Exception):
    """The call was among several in a process that hung or died."""


@dataclass
class _Call:
    id: int
    request: bytes
    num_responses: int
    future: Future[list[Verdict]] = field(default_factory=Future)
    deadline: float = 0
    is_suspect: bool = False
    """It was among several calls in a process that hung or died. It runs again alone, to find the guilty one."""

    def claim(self) -> bool:
        """False if it was cancelled. Once claimed, it cannot be."""
        return self.future.running() or self.future.set_running_or_notify_cancel()


@dataclass
class _Worker:
    process: RewardProcess
    startup_deadline: float
    is_async: bool | None = None
    """None until the function is loaded."""
    calls: dict[int, _Call] = field(default_factory=dict)

    @property
    def deadline(self) -> float | None:
        if self.is_async is None:
            return self.startup_deadline
        return min((call.deadline for call in self.calls.values()), default=None)

    def has_room_for(self, call: _Call) -> bool:
        if not self.is_async or call.is_suspect or any(other.is_suspect for other in self.calls.values()):
            return self.is_async is not None and not self.calls
        return len(self.calls) < _OVERLAPPING_CALLS


class Dispatcher:
    def __init__(
        self, spec: Spec, num_workers: int, timeout_s: float, variables: dict[str, str], has_state: bool = False
    ) -> None:
        """`variables` count where this process has not set them.

        Calls that depend on a process's state cannot simply run again, and raise SharedFailure instead.
        """
        self.loaded: Future[Any] = Future()
        """The function's description, once a worker has loaded it."""
        self._title, self._has_state = spec.title, has_state
        self._setup = pickle.dumps((spec, timeout_s))
        # A copy, since the caller goes on to set variables while the thread starts processes.
        self._environment = variables | dict(os.environ)
        self._timeout_s = timeout_s
        self._startup_timeout_s = max(MIN_STARTUP_TIMEOUT_S, timeout_s)
        self._num_workers = num_workers
        self._workers: list[_Worker] = []
        self._call_ids = itertools.count()
        self._queue: deque[_Call] = deque()
        self._lock = threading.Lock()  # No call may join the queue once `_failure` is set.
        self._failure: Exception | None = None
        self._wake_read_fd, self._wake_write_fd = os.pipe()
        os.set_blocking(self._wake_write_fd, False)
        self._thread = threading.Thread(target=self._run, name="reward-dispatcher", daemon=True)
        self._thread.start()

    def submit(self, responses: list[dict[str, Any]], is_suspect: bool = False) -> Future[list[Verdict]]:
        """One call of the function. Cancelling the future drops a call that has not started."""
        call_id = next(self._call_ids)
        call = _Call(call_id, pickle.dumps((call_id, responses)), len(responses), is_suspect=is_suspect)
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._queue.append(call)
            self._wake()
        return call.future

    def close(self) -> None:
        self._fail(RewardError("The reward pool is closed."))
        self._wake()
        self._thread.join()
        os.close(self._wake_read_fd)
        os.close(self._wake_write_fd)

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes the thread just as well.
            os.write(self._wake_write_fd, b".")

    def _fail(self, failure: Exception) -> None:
        with self._lock:
            self._failure = self._failure or failure

    def _run(self) -> None:
        try:
            while self._failure is None:
                while len(self._workers) < self._num_workers:
                    self._start_worker()
                for worker in self._workers:
                    self._assign_calls(worker)
                self._sleep()
                for worker in list(self._workers):
                    self._collect(worker)
        except Exception as error:  # Whoever waits for a call must hear of it.
            self._fail(error)
        unfinished = [*self._queue, *(call for worker in self._workers for call in worker.calls.values())]
        for worker in self._workers:
            worker.process.kill()
        for call in unfinished:
            if call.claim():
                call.future.set_exception(self._failure)
        if not self.loaded.done():
            self.loaded.set_exception(self._failure)

    def _start_worker(self) -> None:
        process = RewardProcess(self._environment)
        process.unsent += self._setup
        self._workers.append(_Worker(process, time.monotonic() + self._startup_timeout_s))

    def _assign_calls(self, worker: _Worker) -> None:
        while self._queue and worker.has_room_for(self._queue[0]):
            call = self._queue.popleft()
            if call.claim():
                call.deadline = time.monotonic() + self._timeout_s + (_CANCEL_GRACE_S if worker.is_async else 0)
                worker.calls[call.id] = call
                worker.process.unsent += call.request
        worker.process.flush()

    def _sleep(self) -> None:
        deadlines = [deadline for worker in self._workers if (deadline := worker.deadline) is not None]
        with selectors.PollSelector() as selector:
            selector.register(self._wake_read_fd, selectors.EVENT_READ)
            for worker in self._workers:
                selector.register(worker.process.results_fd, selectors.EVENT_READ)
                if worker.process.unsent:
                    selector.register(worker.process.requests_fd, selectors.EVENT_WRITE)
            # poll() refuses very long waits.
            ready = selector.select(min(min(deadlines) - time.monotonic(), 3600) if deadlines else None)
        if any(key.fd == self._wake_read_fd for key, _ in ready):
            os.read(self._wake_read_fd, 1 << 16)

    def _collect(self, worker: _Worker) -> None:
        # The clock is read before the pipe, so a delay in this thread never makes a finished call late.
        now = time.monotonic()
        for message in worker.process.receive():
            if "fatal" in message:
                raise RewardError(message["fatal"])
            if "is_async" in message:
                worker.is_async = message["is_async"]
                if not self.loaded.done():
                    self.loaded.set_result(message["description"])
            else:
                worker.calls.pop(message["id"]).future.set_result(message["verdicts"])
        if worker.process.has_hung_up or (worker.deadline is not None and worker.deadline < now):
            self._retire(worker)

    def _retire(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        died = worker.process.has_hung_up
        ending = worker.process.kill()
        if worker.is_async is None:
            raise RewardError(
                f"{self._title} died while loading ({ending}). Check that its file can be imported."
                if died
                else f"{self._title} did not load within {self._startup_timeout_s:g} s. "
                "Do less work when its file is imported, or raise reward_model.timeout_s above that."
            )
        cause = f"its process died ({ending})" if died else describe_timeout(self._timeout_s)
        for call in reversed(worker.calls.values()):
            if len(worker.calls) == 1:
                call.future.set_result([cause] * call.num_responses)
            elif self._has_state:
                call.future.set_exception(SharedFailure())
            else:
                call.is_suspect = True
                self._queue.appendleft(call)
