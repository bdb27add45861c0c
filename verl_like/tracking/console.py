"""A progress bar on a terminal, and verl's line a step in a log."""

import re
import shutil
import sys
from collections.abc import Iterator, Mapping

from tqdm import tqdm

from verl_like.config.schema.trainer import TrainerConfig
from verl_like.records import Group

BAR_FIELDS = {"critic/score/mean": "reward", "response_length/mean": "length", "actor/entropy": "entropy"}


class Console:
    def __init__(self, config: TrainerConfig, first_step: int, last_step: int) -> None:
        self._is_on, self._num_samples = "console" in config.logger, config.log_val_generations
        self._bar, self._val_only = None, config.val_only
        if self._is_on and sys.stdout.isatty() and not config.val_only:
            # tqdm would draw nothing on a terminal that reports no size, as some containers' do.
            columns, rows = shutil.get_terminal_size()
            self._bar = tqdm(
                total=last_step, initial=first_step, unit="step", file=sys.stdout, ncols=columns, nrows=rows
            )
        self._validations: dict[int, dict[str, float]] = {}
        self._last_metrics: Mapping[str, float] = {}
        self._samples: list[list[Group]] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        core = {name: value for name, value in metrics.items() if name.startswith("val-core/")}
        is_new_validation = core and step not in self._validations
        if core:
            self._validations[step], self._last_metrics = core, metrics
        if self._val_only and sys.stdout.isatty():
            return  # the table says it better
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
        if self._val_only:
            self._write("\n".join(_table(self._last_metrics)))

    def _write(self, text: str) -> None:
        if self._is_on:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()


def _table(metrics: Mapping[str, float]) -> Iterator[str]:
    """For each data source, the statistics of its main metric."""
    for main in filter(None, (re.fullmatch(r"(?s)val-core/(.*)/mean@\d+", name) for name in metrics)):
        yield f"\n{_plain(main[1])}\n  {'':<9}{'value':>8}{'std. error':>12}"
        for name, value in metrics.items():
            if found := re.fullmatch(rf"val-\w+/{re.escape(main[1])}/(\w+@\d+)(/mean)?", name):
                label = found[1].replace("best", "pass") if main[1].endswith("/acc") else found[1]
                error = metrics.get(f"val-aux/{main[1]}/{found[1]}/stderr")
                yield f"  {label:<9}{value:>8.4f}" + ("" if error is None else f"{error:>12.4f}")


def _plain(name: str) -> str:
    """Names come partly from the data, and must not break the line or steer the terminal."""
    return name if name.isprintable() else repr(name)[1:-1]
