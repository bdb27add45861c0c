"""Runs -> the page, and back. The page holds them as JSON, and its script only ever shows that as text."""

import base64
import hashlib
import json
import re
import time
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal

from verl_like.storage import write_atomically
from verl_like.tracking.report.history import History
from verl_like.tracking.report.troubles import find_troubles

METRICS, PAGE = "metrics.jsonl", "report.html"
Json = dict[str, Any]


@dataclass
class RunNotes:
    """What the page says of a run besides its metrics. It is stored nowhere else."""

    settings: dict[str, str] = field(default_factory=dict)
    status: Literal["running", "finished", "stopped", "failed", ""] = ""
    cause: str = ""
    samples: dict[str, list[tuple[int, list[Json]]]] = field(default_factory=dict)
    """For training and for validation: steps, each with its groups."""


def run_name(folder: Path) -> str:
    """Evaluations and the jobs of a sweep have only a number."""
    return f"{folder.parent.name}/{folder.name}" if folder.name.isdigit() else folder.name


def write_page(file: Path, runs: list[tuple[str, History, RunNotes]]) -> None:
    shown = [
        {"name": name, "curves": history.curves, "first": history.first, "last": history.last, "notes": vars(notes)}
        | {"troubles": find_troubles(history, notes.status == "running")}
        for name, history, notes in runs
    ]
    data = json.dumps({"time": time.time(), "runs": shown}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # With no "<", nothing can end the element. A lone surrogate becomes the escape that JSON has for it.
    data = data.replace("<", "\\u003c").encode(errors="backslashreplace").decode()
    page = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        page = page.replace(f"@{tag}-hash@", base64.b64encode(hashlib.sha256(code.encode()).digest()).decode())
    write_atomically(file, page.replace("@data@", data))


def read_notes(file: Path) -> RunNotes | None:
    """None unless `file` is the page of one run."""
    try:
        (data,) = re.findall(r'<script type="application/json" id="data">([^<]*)', file.read_text(encoding="utf-8"))
        (run,) = json.loads(data)["runs"]
        return RunNotes(**run["notes"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def flatten(value: Any, key: str = "") -> dict[str, str]:
    """Nested settings as text, by dotted key."""
    if isinstance(value, dict) and value:
        return {
            k: v for name, item in value.items() for k, v in flatten(item, f"{key}.{name}" if key else name).items()
        }
    return {key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)}
