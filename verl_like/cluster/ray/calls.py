"""A worker as the controller sees it: calls with a deadline, and errors that say where they happened."""

import asyncio
from dataclasses import dataclass
from typing import Any

import ray
import torch
from safetensors import SafetensorError

from verl_like.errors import RunError, WorkerFailure

_WRITES = ("start_save", "finish_save", "export")


@dataclass(eq=False)
class Worker:
    name: str
    actor: Any
    timeout_s: float

    async def call(self, method: str, *arguments: Any, timeout_s: float | None = 0) -> Any:
        """With `timeout_s=None`, the caller keeps the deadline."""
        doing = arguments[0] if method == "train" else method
        timeout_s = self.timeout_s if timeout_s == 0 else timeout_s
        try:
            return await asyncio.wait_for(getattr(self.actor, method).remote(*arguments), timeout_s)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            # A full disk or a user's mistake would only happen again.
            if isinstance(cause, RunError) and method in ("start", "start_engine"):
                raise type(cause)(f"{self.name} could not start: {cause}") from None
            if isinstance(cause, RunError) or (isinstance(cause, OSError | SafetensorError) and method in _WRITES):
                raise cause from None
            message = f"{self.name} failed in {doing}: {type(cause).__name__}: {cause}"
            raise WorkerFailure(message, isinstance(cause, torch.OutOfMemoryError)) from error
        except ray.exceptions.RayError as error:
            reason = " ".join(str(error).strip().splitlines()[-1].split())[:300]
            raise WorkerFailure(f"{self.name} died during {doing}. {reason}") from error
        except asyncio.TimeoutError:
            raise WorkerFailure(
                f"{self.name} did not finish {doing} within trainer.stall_timeout_s={timeout_s:g} s."
            ) from None

    def kill(self) -> None:
        ray.kill(self.actor)


async def gather(*calls: Any) -> list[Any]:
    """Raises at the first failure, since the other calls may be waiting for the one that failed."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
