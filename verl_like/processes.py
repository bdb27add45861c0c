"""Child processes that never outlive us."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

import psutil

# `read` returns when our end of its pipe closes, as it does however we die. The child cannot keep this watch
# itself: it may be someone else's program, or spin in C code.
# The watch goes to the background, since Ray kills an actor's own children first, and nothing further down.
_GUARD = 'exec 3<&0; (read _ <&3; kill -s KILL -- "-$0"; [ -z "$1" ] || rm -rf -- "$1") 2>/dev/null &'


class GuardedProcess:
    def __init__(self, command: Sequence[str], scratch: str = "", **options: Any) -> None:
        """The folder `scratch` is removed with it."""
        # A session of its own keeps Ctrl-C away, and makes the child and its children one group to kill.
        self.child = subprocess.Popen(command, start_new_session=True, **options)
        guard = ["/bin/sh", "-c", _GUARD, str(self.child.pid), scratch]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def kill(self) -> str:
        """Kills the child and all that it started, and says how the child ended."""
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self.child.pid).children(recursive=True):  # some may have left the group
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)
        if self._guard.returncode is None:
            self._guard.communicate()
            self.child.communicate()
        code = self.child.returncode
        return f"exit code {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
