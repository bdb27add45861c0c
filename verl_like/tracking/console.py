"""A progress bar on a terminal, and verl's line a step in a log."""

import shutil
import sys
from collections.abc import Mapping

from tqdm import tqdm

from verl_like.config.schema.trainer import TrainerConfig
from verl_like.records import Group

BAR_FIELDS = {"critic/score/mean": "reward", "response_length/mean": "length", "actor/entropy": "entropy"}


class Console:
    def __init__(self, config: TrainerConfig, first_step: int, last_step: int) -> None:
        self._is_on, self._num_samples = "console" in config.logger, config.log_val_generations
        self._bar = None
        if self._is_on and sys.stdout.isatty():
            # tqdm would draw nothing on a terminal that reports no size, as some containers' do.
            columns, rows = shutil.get_terminal_size()
            self._bar = tqdm(
                total=last_step, initial=first_step, unit="step", file=sys.stdout, ncols=columns, nrows=rows
            )
        self._validations: dict[int, dict[str, float]] = {}
        self._samples: list[list[Group]] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        core = {name: value for name, value in metrics.items() if name.startswith("val-core/")}
        is_new_validation = core and step not in self._validations
        if core:
            self._validations[step] = core
        if self._bar is None:
            self._write(" - ".join([f"step:{step}", *(f"{_plain(name)}:{value}" for name, value in metrics.items())]))
            return
        if is_new_validation:
            self._write(f"step {step}: " + ", ".join(f"{_plain(name)} {value:.3f}" for name, value in core.items()))
        shown = {label: f"{metrics[name]:.3g}" for name, label in BAR_FIELDS.items() if name in metrics}
        if shown:
            self._bar.set_postfix(shown, refresh=False)
            self._bar.update(step - self._bar.n)

    def remember_samples(self, groups: list[Group]) -> None:
        self._samples = [*self._samples[:1], groups[: self._num_samples]]

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summarize(self) -> None:
        """Samples and scores of this process's first and last validation."""
        labels = ["before", "after"][-len(self._samples) :]
        for versions in zip(*self._samples, strict=True):
            self._write(f"\nprompt  {versions[0].prompt.text!r}\ntruth   {versions[0].prompt.truth!r}")
            for label, group in zip(labels, versions, strict=True):
                self._write(f"{label:<7} {group.outcomes[0].text!r} (reward {group.outcomes[0].shaped_score})")
        if self._validations:
            first, last = min(self._validations), max(self._validations)
            self._write("")
            if first != last:
                self._write(f"Initial validation metrics: {self._validations[first]}")
            self._write(f"Final validation metrics: {self._validations[last]}")

    def _write(self, text: str) -> None:
        if self._is_on:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()


def _plain(name: str) -> str:
    """Names come partly from the data, and must not break the line or steer the terminal."""
    return name if name.isprintable() else repr(name)[1:-1]
