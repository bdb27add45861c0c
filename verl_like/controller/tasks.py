"""Waiting for groups, with a deadline."""

import asyncio
from collections.abc import Collection
from typing import Any

from verl_like.errors import Starved
from verl_like.records import Group


def stalled(tasks: Collection[asyncio.Task[Any]], timeout_s: float) -> Starved:
    """Each task is named for its prompt's origin."""
    return Starved(
        f"Waited {timeout_s:g} s for the responses and rewards of {len(tasks)} prompts, such as "
        f"{min(task.get_name() for task in tasks)}, and none finished. If they are just slow, raise "
        "trainer.stall_timeout_s."
    )


async def wait_for_any(tasks: Collection[asyncio.Task[Group]], timeout_s: float) -> set[asyncio.Task[Group]]:
    done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    if not done:
        raise stalled(tasks, timeout_s)
    return done


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
