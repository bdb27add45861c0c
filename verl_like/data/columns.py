"""Finding a column by the name that a user gave it."""

import difflib
import json
from collections.abc import Collection
from typing import Any

Row = dict[str, Any]
ColumnPath = tuple[str, ...]


class RowError(Exception):
    """A fault in one row. The caller knows where the row came from, and adds that."""


def fold(name: str) -> str:
    return name.removeprefix("\ufeff").strip().casefold()


def find_column(names: Collection[str], wanted: str) -> str | None:
    """The column of exactly this name, else the one that differs only in case and surrounding space."""
    if wanted in names:
        return wanted
    matches = [name for name in names if fold(name) == fold(wanted)]
    if len(matches) > 1:
        raise RowError(f"the columns {matches[0]!r} and {matches[1]!r} could both be {wanted!r}. Rename one.")
    return matches[0] if matches else None


def find_path(names: Collection[str], key: str) -> ColumnPath | None:
    """A column and the fields below it. A column whose own name has dots comes first."""
    if column := find_column(names, key):
        return (column,)
    root, *fields = key.split(".")
    column = find_column(names, root)
    return (column, *fields) if column else None


def require_path(names: Collection[str], key: str, setting: str) -> ColumnPath:
    if path := find_path(names, key):
        return path
    raise RowError(f"no column {key!r}. {offer('columns', names, key)} Set {setting} to the right one.")


def value_at(row: Row, path: ColumnPath) -> Any:
    value = row[path[0]]
    for depth in range(1, len(path)):
        parent = as_object(value, path[depth - 1])
        if parent and path[depth] not in parent:
            raise RowError(f"no field {'.'.join(path[: depth + 1])!r}. {offer('fields', parent, path[depth])}")
        value = parent.get(path[depth])
    return value


def as_object(value: Any, name: str) -> Row:
    """A nested value, which flat formats store as JSON text. An empty cell is an empty object."""
    if isinstance(value, dict):
        return value
    if is_blank(value):
        return {}
    try:
        parsed = json.loads(value)
    except (TypeError, ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise RowError(f"{name!r} must be an object, or one written as JSON, but is {preview(value)}.")
    return parsed


def is_blank(value: Any) -> bool:
    # pandas writes a missing value as NaN, the one value that differs from itself.
    return not value.strip() if isinstance(value, str) else value is None or value != value


def offer(kind: str, names: Collection[str], wanted: str) -> str:
    return f"The {kind} are: {', '.join(map(preview, names)) or 'none'}.{suggest(names, wanted)}"


def suggest(names: Collection[str], wanted: str) -> str:
    nearest = difflib.get_close_matches(wanted, names, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def preview(value: Any, width: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."
