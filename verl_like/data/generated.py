"""Tasks that need no file, named `generated:<task>@<split>`."""

import hashlib
from collections.abc import Callable

from verl_like.data.columns import Row

_NUM_HELD_OUT = 100


def addition() -> dict[str, list[Row]]:
    """Every sum of a two-digit and a one-digit number, in two disjoint splits."""
    rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10, 100) for b in range(1, 10)]
    # Unlike a library's shuffle, a hash gives the same order in every version.
    rows.sort(key=lambda row: hashlib.sha256(row["prompt"].encode()).digest())
    return {"train": rows[_NUM_HELD_OUT:], "test": rows[:_NUM_HELD_OUT]}


TASKS: dict[str, Callable[[], dict[str, list[Row]]]] = {"addition": addition}
