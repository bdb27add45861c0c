"""Failures that a user can act on. The command line prints their message and no traceback."""

import functools
import signal
import sys
from collections.abc import Callable, Sequence


class RunError(Exception):
    """The run cannot go on. The message gives the cause and the fix."""


class ConfigError(RunError):
    pass


class DataError(RunError):
    pass


class RewardError(RunError):
    pass


class CheckpointError(RunError):
    pass


class Diverged(RunError):
    """The weights are no longer sound, and must not replace a checkpoint."""


class Starved(RunError):
    """A step cannot get its groups."""


class WorkerFailure(RunError):
    """A worker died, hung or failed in a way that starting the workers again may cure."""

    def __init__(self, message: str, is_out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.is_out_of_memory = is_out_of_memory


class Interrupted(RunError):
    """A signal ended the run."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def command(main: Callable[[Sequence[str] | None], int | None]) -> Callable[..., int]:
    """Makes `main` return an exit status, whatever stops it."""

    @functools.wraps(main)
    def exit_status(argv: Sequence[str] | None = None) -> int:
        try:
            return main(argv) or 0
        except Interrupted as error:
            print(error, file=sys.stderr)
            return 128 + error.signal_number
        except RunError as error:
            print(f"Error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 128 + signal.SIGINT

    return exit_status
