"""Each full garbage collection walks all of PyTorch's objects. These spare start-up most of them."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def heap_set_aside() -> Iterator[None]:
    """Collections see only new objects. Afterwards, the others count as old."""
    if gc.get_freeze_count():  # by the caller, for good
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For importing the libraries, whose objects all stay."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with heap_set_aside():
            if was_enabled:
                gc.enable()
