"""A file of metrics -> curves of bounded size, read as a stream so that a long run takes no more memory."""

import itertools
import json
import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from verl_like.errors import RunError

logger = logging.getLogger(__name__)

MAX_POINTS, MAX_CURVES = 250, 400
WINDOW = 10
Line = dict[str, float]


@dataclass
class History:
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """By name, (step, value). In a long run each point is a mean over neighbouring steps."""
    first: Line = field(default_factory=dict)
    last: Line = field(default_factory=dict)
    """Each metric's own first and last value."""
    early: list[Line] = field(default_factory=list)
    recent: deque[Line] = field(default_factory=lambda: deque(maxlen=WINDOW))
    """The first and the last `WINDOW` training steps."""


def read_history(file: Path) -> History:
    history = History()
    if not file.exists():
        return history
    with file.open("rb") as stream:
        width = math.ceil(sum(1 for _ in stream) / MAX_POINTS)
    lines = _read_lines(file)
    while chunk := list(itertools.islice(lines, width)):
        columns, trained = defaultdict(list), [line for line in chunk if "timing_s/step" in line]
        history.early += trained[: WINDOW - len(history.early)]
        history.recent += trained
        for line in chunk:
            for name, value in line.items():
                columns[name].append((line["step"], value))
        for name, points in columns.items():
            if name not in history.curves and len(history.curves) >= MAX_CURVES and not name.startswith("val-core/"):
                continue
            history.first.setdefault(name, points[0][1])
            history.last[name] = points[-1][1]
            if name.startswith("timing_s/") and trained:  # a phase that a step lacks took none of its time
                points = [(line["step"], line.get(name, 0)) for line in trained]
            step, mean = (sum(axis) / len(points) for axis in zip(*points, strict=True))
            if math.isfinite(mean):
                history.curves.setdefault(name, []).append((round(step, 1), float(f"{mean:.5g}")))
    return history


def _read_lines(file: Path) -> Iterator[Line]:
    with file.open("rb") as stream:
        for number, text in enumerate(stream, start=1):
            try:
                line = {k: v for k, v in json.loads(text).items() if isinstance(v, int | float) and math.isfinite(v)}
            except (ValueError, AttributeError, OverflowError):
                line = {}
            if "step" in line:
                yield line
            elif not text.endswith(b"\n"):
                logger.warning("%s line %d is half written, and is left out.", file, number)
            elif text.strip():
                raise RunError(f"{file} line {number} is not a JSON object with a step. Repair or delete that line.")
