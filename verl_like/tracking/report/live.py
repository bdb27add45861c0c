"""Keeps a run's page fresh. It can neither stop training nor take more than a sliver of its time."""

import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

from verl_like.config.render import hide_secrets, public_settings
from verl_like.config.schema import Config
from verl_like.errors import Interrupted
from verl_like.records import NUM_SHOWN_GROUPS, Group
from verl_like.tracking.report.history import read_history
from verl_like.tracking.report.page import METRICS, PAGE, Json, RunNotes, flatten, read_notes, run_name, write_page
from verl_like.tracking.report.samples import SampleFormat

logger = logging.getLogger(__name__)

MAX_TIME_SHARE = 0.002
MAX_SAMPLED_STEPS = {"training": 12, "validation": 4}


class LiveReport:
    def __init__(self, config: Config, folder: Path, last_kept_step: float) -> None:
        self._folder, self._file = folder, folder / PAGE
        self._format = SampleFormat(config)
        self._notes = RunNotes(flatten(public_settings(config)), "running")
        self._due_at, self._has_warned = 0.0, False
        # Most samples are dropped before a page shows them, so they are put into shape only then.
        self._samples: dict[str, dict[int, Callable[[], list[Json]]]] = {kind: {} for kind in MAX_SAMPLED_STEPS}
        earlier = (read_notes(self._file) or RunNotes()).samples
        for kind, steps in self._samples.items():
            steps |= {step: groups.copy for step, groups in earlier.get(kind, ()) if step <= last_kept_step}

    def add_samples(self, kind: str, step: int, groups: list[Group]) -> None:
        # Not whole groups, whose payloads would stay alive.
        shown = [(group.prompt, group.outcomes) for group in groups if group.outcomes[0].text is not None]
        if not (shown := shown[:NUM_SHOWN_GROUPS]):
            return
        samples = self._samples[kind]
        samples[step] = functools.cache(lambda: [self._format.group(*parts) for parts in shown])
        if len(steps := sorted(samples)) > MAX_SAMPLED_STEPS[kind]:
            # The first and the last stay, and the rest stay spread out.
            del samples[steps[min(range(1, len(steps) - 1), key=lambda i: steps[i + 1] - steps[i - 1])]]

    def refresh(self) -> None:
        if (started := time.monotonic()) >= self._due_at:
            self._write()
            self._due_at = started + (time.monotonic() - started) / MAX_TIME_SHARE

    def __enter__(self) -> "LiveReport":
        self._write()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._notes.status = "finished"
        if error is not None:
            self._notes.status = "stopped" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            self._notes.cause = self._format.text(hide_secrets(str(error) or type(error).__name__))
        self._write()

    def _write(self) -> None:
        try:
            for kind, samples in self._samples.items():
                self._notes.samples[kind] = [(step, samples[step]()) for step in sorted(samples)]
            write_page(self._file, [(run_name(self._folder), read_history(self._folder / METRICS), self._notes)])
        except Exception as error:
            if not self._has_warned:
                logger.warning("Cannot write %s: %s\nTraining goes on.", self._file, error)
            self._has_warned = True
