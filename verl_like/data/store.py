"""Bytes that wait on disk, so that rows, tokens and images take no memory."""

import base64
import datetime
import decimal
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from verl_like.errors import DataError

Span = Sequence[int]
"""An offset and a length."""

# What a parquet cell may hold and JSON may not: how to write it, and how to read it back. A datetime is a date too.
_TAGGED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (str, datetime.time.fromisoformat),
    datetime.timedelta: (datetime.timedelta.total_seconds, lambda seconds: datetime.timedelta(seconds=seconds)),
    decimal.Decimal: (str, decimal.Decimal),
    uuid.UUID: (str, uuid.UUID),
    object: (str, str),
}
_READERS = {kind.__name__: read for kind, (_, read) in _TAGGED.items()}
_TAG = "\0type"


def _tag(value: Any) -> dict[str, Any]:
    kind = next(kind for kind in _TAGGED if isinstance(value, kind))
    return {_TAG: kind.__name__, "value": _TAGGED[kind][0](value)}


to_json = json.JSONEncoder(default=_tag, check_circular=False, separators=(",", ":")).encode
_from_json = json.JSONDecoder(object_hook=lambda o: _READERS[o[_TAG]](o["value"]) if _TAG in o else o).raw_decode


class Store:
    """A nameless temporary file to add to, or the rest of an open `file` to read."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self._file = file or tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._start = self._file.tell()
        self.size = os.fstat(self._file.fileno()).st_size - self._start

    def add(self, data: bytes) -> Span:
        """`read` sees it after a `flush`."""
        span = self.size, len(data)
        self.size += len(data)
        try:
            self._file.write(data)
        except OSError as error:
            raise _no_room(error) from error
        return span

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from error

    def read(self, span: Span) -> bytes:
        return os.pread(self._file.fileno(), span[1], self._start + span[0])

    def read_json(self, span: Span) -> Any:
        return _from_json(self.read(span).decode())[0]

    def copy_to(self, file: BinaryIO) -> None:
        self._file.seek(self._start)
        shutil.copyfileobj(self._file, file, 2**20)


def _no_room(error: OSError) -> DataError:
    return DataError(f"Cannot keep the rows in {tempfile.gettempdir()}: {error}. Set TMPDIR.")
