"""Child processes that never outlive us."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import psutil

# `read` returns when our end of its pipe closes, as it does however we die. The child cannot keep this watch
# itself: it may be someone else's program, or spin in C code.
# The watch goes to the background, since Ray kills an actor's own children first, and nothing further down.
_GUARD = """exec 3<&0; (
    read _ <&3
    for _ in $(seq "$2"); do kill -s "${signal:-TERM}" -- "-$0" || break; signal=0; sleep 1; done
    kill -s KILL -- "-$0"; [ -z "$1" ] || rm -rf -- "$1"
) 2>/dev/null &"""


class GuardedProcess:
    def __init__(
        self, command: Sequence[str], env: dict[str, str], scratch: str = "", grace_s: int = 0, **options: Any
    ) -> None:
        """The folder `scratch` is removed with it. With `grace_s`, it is first asked to end.

        It inherits no variables: that fails with "Bad address" if another thread sets one at the same moment.
        """
        self._grace_s = grace_s
        # A session of its own keeps Ctrl-C away, and makes the child and its children one group to kill.
        self.child = subprocess.Popen(command, env=env, start_new_session=True, **options)
        guard = ["/bin/sh", "-c", _GUARD, str(self.child.pid), scratch, str(grace_s)]
        self._guard = subprocess.Popen(
            guard, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )

    def kill(self) -> str:
        """Kills the child and all that it started, and says how the child ended."""
        if self._guard.returncode is None:
            self._end_family()
            self._guard.communicate()
            self.child.communicate()
        code = self.child.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def _end_family(self) -> None:
        descendants = []  # some may have left the group
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(self.child.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for tick in range(10 * self._grace_s):
                self.child.poll()  # until it is reaped, it counts as one of the group
                os.killpg(self.child.pid, 0 if tick else signal.SIGTERM)
                time.sleep(0.1)
            os.killpg(self.child.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        self.child.wait()
