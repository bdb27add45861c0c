"""The parent's handle on one reward process: start it, talk to it without blocking, and kill it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

import psutil

# A fresh interpreter with our import path. Unlike multiprocessing, it never runs the user's main script again.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from verl_like.rewards.worker import main; main(int(sys.argv[1]))"
# `read` returns when our end of its pipe closes, as it does however we die. The worker cannot keep this watch
# itself, since a reward that spins in C code never lets another thread run.
_GUARD = 'read _; kill -s KILL -- "-$0" 2>/dev/null'


class RewardProcess:
    def __init__(self) -> None:
        self.results_fd, results_write_fd = os.pipe()
        # A session of its own keeps Ctrl-C away, and makes the worker and its children one group to kill.
        self._worker = subprocess.Popen(
            [sys.executable, "-u", "-c", _BOOTSTRAP, str(results_write_fd), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            pass_fds=[results_write_fd],
            start_new_session=True,
        )
        os.close(results_write_fd)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._worker.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        assert self._worker.stdin is not None
        self.requests_fd = self._worker.stdin.fileno()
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
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self._worker.pid).children(
                recursive=True
            ):  # Some may have left the group.
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._worker.communicate()
        os.close(self.results_fd)
        code = self._worker.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
