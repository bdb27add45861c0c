"""Writes checkpoints while training goes on, one at a time."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from verl_like.config.schema.trainer import TrainerConfig
from verl_like.controller import checkpoints
from verl_like.controller.checkpoints import TrainerState
from verl_like.controller.workers import Workers
from verl_like.errors import CheckpointError
from verl_like.storage import AnyPath


class Saver:
    def __init__(self, workers: Workers, root: AnyPath, config: TrainerConfig, step: int) -> None:
        self._workers, self._root, self._config = workers, root, config
        self._saved_at = time.monotonic()
        self._folder = self._folder_of(step)
        self._unscored: AnyPath = None
        self._pending: asyncio.Task[None] | None = None

    def is_due(self, step: int, is_urgent: bool) -> bool:
        is_overdue = time.monotonic() - self._saved_at >= self._config.recovery_interval_s
        return (is_urgent or is_overdue or self._is_scheduled(step)) and step > 0 and not self._folder_of(step).exists()

    async def begin(self, step: int, in_background: bool) -> None:
        await self.finish()
        self._folder, self._saved_at = self._folder_of(step), time.monotonic()
        with self._explaining_failure():
            checkpoints.mark_unfinished(self._folder)
            await self._workers.start_save(str(self._folder), in_background)

    def commit_when_written(self, state: TrainerState, score: float | None) -> None:
        async def commit() -> None:
            with self._explaining_failure():
                digests, is_scheduled = await self._workers.finish_save(), self._is_scheduled(state.step)
                await asyncio.to_thread(checkpoints.commit, self._folder, state, digests, is_scheduled, score)
            await asyncio.to_thread(checkpoints.prune, self._root, self._config.max_actor_ckpt_to_keep, self._unscored)

        self._pending = asyncio.create_task(commit())

    def expect_score(self, step: int) -> None:
        """Its checkpoint may turn out to be the best, so it stays until `add_score`."""
        self._unscored = self._folder_of(step)

    def add_score(self, step: int, score: float | None) -> None:
        async def add(earlier: asyncio.Task[None] | None, folder: AnyPath) -> None:
            if earlier is not None:
                await earlier
            if (folder / checkpoints.MANIFEST).exists():
                checkpoints.set_validation_score(folder, score)
            if self._unscored == folder:
                self._unscored = None

        self._pending = asyncio.create_task(add(self._pending, self._folder_of(step)))

    async def check(self) -> None:
        if self._pending is not None and self._pending.done():
            await self.finish()

    async def finish(self) -> None:
        while (pending := self._pending) is not None:
            try:
                await pending
            finally:
                if self._pending is pending:  # a score may have been added meanwhile
                    self._pending = None

    def _is_scheduled(self, step: int) -> bool:
        return self._config.save_freq is not None and step % self._config.save_freq == 0

    def _folder_of(self, step: int) -> AnyPath:
        return self._root / f"{checkpoints.PREFIX}{step}"

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):
                checkpoints.delete(self._folder)
            raise CheckpointError(
                f"Cannot write {self._folder}: {error}. Earlier checkpoints are whole. "
                "Free some space, or lower trainer.max_actor_ckpt_to_keep."
            ) from error
