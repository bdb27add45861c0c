"""What an entry of `data.train_files` or `data.val_files` names: a file, a data set or a generated task."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from verl_like.data.columns import offer, suggest
from verl_like.data.files import (
    NumberedRows,
    holds_json_array,
    read_csv,
    read_json_array,
    read_json_lines,
    read_parquet,
)
from verl_like.data.generated import TASKS
from verl_like.data.hub import read_dataset
from verl_like.errors import DataError

_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<config>[^:@/]+))?(?:@(?P<split>[^:@/]+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_EXTENSION = re.compile(r"\.[A-Za-z]+$")
_DEFAULT_SPLITS = {"data.train_files": ("train",), "data.val_files": ("test", "validation")}


@dataclass(frozen=True)
class Source:
    name: str
    unit: Literal["line", "row"]
    """What the rows' numbers count, from 1."""
    data_source: str
    """For rows that name none."""
    rows: NumberedRows
    """Read on demand, once."""
    files: tuple[Path, ...] = ()
    """Those whose contents decide the rows, if that is known."""
    folder: Path = Path()
    """Where the relative paths in its rows start."""
    paths_last: bool = True
    """Those of a data set may lead into a cache that goes once the rows are read."""

    @property
    def location(self) -> str:
        """What precedes a row's number in its origin, such as `train.jsonl line`."""
        return f"{self.name} {self.unit}"


def open_source(entry: str, key: str, prompt_key: str) -> Source:
    path = _local_path(entry)
    if path.is_file():
        return _open_file(path, key, prompt_key)

    parts = _DATASET.fullmatch(entry)
    if parts is None:
        raise DataError(f"{key} has an empty entry. Give it a file or a data set.")
    name, config, split = parts.groups()
    choose_split = partial(_choose_split, wanted=split, entry=entry, key=key)
    if name == "generated":
        if config not in TASKS:
            raise DataError(f"{key}: {entry} is not a generated task. {offer('tasks', TASKS, config or '')}")
        splits = TASKS[config]()
        return Source(entry, "row", config, enumerate(splits[choose_split(splits)], start=1))

    path = _local_path(name)
    if path.is_dir():
        rows, files = read_dataset(str(path.resolve()), config, choose_split)
        return Source(entry, "row", path.resolve().name, rows, files, path, paths_last=False)
    if path.is_file():
        raise DataError(f"{key}: {name} is a file, so it has no configs or splits. Remove {entry[len(name) :]!r}.")
    # A mistyped path must not be sent to the hub. A file extension or an existing folder gives one away.
    if _HUB_NAME.fullmatch(name) and not _FILE_EXTENSION.search(entry) and not path.parent.is_dir():
        return Source(entry, "row", path.name, *read_dataset(name, config, choose_split), paths_last=False)
    raise DataError(f"{key}: file not found: {path.absolute()}.{_suggest_path(path.absolute())}")


def _local_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (`Path.expanduser` raises on a typo such as `~data/`)


def _open_file(path: Path, key: str, prompt_key: str) -> Source:
    def source(unit: Literal["line", "row"], rows: NumberedRows) -> Source:
        return Source(str(path), unit, path.stem, rows, (path,), path.parent)

    match path.suffix.lower():
        case ".parquet":
            return source("row", read_parquet(path))
        case ".json" | ".jsonl" | ".ndjson" if holds_json_array(path):
            return source("row", read_json_array(path))
        case ".json" | ".jsonl" | ".ndjson":
            return source("line", read_json_lines(path))
        case ".csv" | ".tsv":
            return source("line", read_csv(path, prompt_key))
        case _:
            raise DataError(f"{key}: {path} has an unknown file type. Use .parquet, .jsonl, .json, .csv or .tsv.")


def _choose_split(splits: Collection[str], wanted: str | None, entry: str, key: str) -> str:
    choices = (wanted,) if wanted else _DEFAULT_SPLITS[key]
    for choice in choices:
        if choice in splits:
            return choice
    raise DataError(
        f"{key}: {entry} has no split {' or '.join(map(repr, choices))}. "
        f"{offer('splits', splits, choices[0])} Name one after an @."
    )


def _suggest_path(path: Path) -> str:
    """The nearest name for the first part of the path that is missing."""
    while not path.parent.exists():
        path = path.parent
    return suggest([sibling.name for sibling in path.parent.glob("*")], path.name)
