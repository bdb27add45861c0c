"""Faults to set up in a run's own process."""

import itertools
import os
import signal
import sys


def kill_at_write(folder, number):
    """SIGKILL just before the run's `number`th change to its folder."""
    writes = itertools.count()

    def watch(event, arguments):
        is_write = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir", "shutil.rmtree") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        # rmtree names each file relative to its open folder.
        is_ours = is_write and (folder in str(arguments[0]) or "state" in str(arguments[0]))
        if is_ours and next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def signal_at_call(target, number, signal_number, times=1):
    """Sends a signal at the `number`th call of a method, given as `module:Class.method`."""
    module, name = target.split(":")
    class_name, method_name = name.split(".")
    owner = getattr(sys.modules[module], class_name)
    method, calls = getattr(owner, method_name), itertools.count(1)

    def signalling(*arguments):
        for _ in range(times if next(calls) == number else 0):
            os.kill(os.getpid(), signal_number)
        return method(*arguments)

    setattr(owner, method_name, signalling)
