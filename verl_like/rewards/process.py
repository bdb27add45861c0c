"""The parent's handle on one reward process: start it, talk to it without blocking, and kill it."""

import contextlib
import json
import os
import subprocess
import sys
from typing import Any

from verl_like.processes import GuardedProcess

# A fresh interpreter with our import path. Unlike multiprocessing, it never runs the user's main script again.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from verl_like.rewards.worker import main; main(int(sys.argv[1]))"


class RewardProcess:
    def __init__(self, environment: dict[str, str]) -> None:
        self.results_fd, results_write_fd = os.pipe()
        self._worker = GuardedProcess(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(results_write_fd), *map(str, sys.path)],
            environment,
            stdin=subprocess.PIPE,
            pass_fds=[results_write_fd],
        )
        os.close(results_write_fd)
        assert self._worker.child.stdin is not None
        self.requests_fd = self._worker.child.stdin.fileno()
        os.set_blocking(self.requests_fd, False)
        os.set_blocking(self.results_fd, False)
        self.unsent = bytearray()
        self._partial_line = b""
        self.has_hung_up = False

    def flush(self) -> None:
        """Writes as much of `unsent` as the pipe takes."""
        try:
            if self.unsent:
                del self.unsent[: os.write(self.requests_fd, self.unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.unsent.clear()  # `receive` reports the death.

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived."""
        chunks = [self._partial_line]
        with contextlib.suppress(BlockingIOError):
            while chunk := os.read(self.results_fd, 1 << 16):
                chunks.append(chunk)
            self.has_hung_up = True
        *lines, self._partial_line = b"".join(chunks).split(b"\n")
        return [json.loads(line) for line in lines]

    def kill(self) -> str:
        """Kills the worker and all that it started, and says how the worker ended."""
        ending = self._worker.kill()
        os.close(self.results_fd)
        return ending
