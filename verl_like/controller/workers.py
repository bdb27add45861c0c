"""What the controller asks of an executor."""

from pathlib import Path
from typing import Protocol

from verl_like.learner.worker import TrainingWorker
from verl_like.records import Group
from verl_like.rollout.episodes import GroupTask


class Workers(Protocol):
    trainer: TrainingWorker

    async def run_group(self, task: GroupTask) -> Group: ...

    async def begin_training(self) -> None:
        """Hands the memory of shared devices to the learner."""

    async def publish_weights(self, version: int) -> None:
        """Gives the engines the learner's weights, and lets them generate."""

    async def save(self, folder: Path) -> list[str]:
        """Writes weights and optimizer state, and returns the files' names."""

    async def load(self, files: list[Path]) -> None: ...

    async def export(self, folder: Path) -> None: ...

    async def memory_metrics(self) -> dict[str, float]: ...
