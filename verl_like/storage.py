"""Folders on a disk or behind an fsspec URL, and writes that survive a crash."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash
from upath import UPath

AnyPath = Any
"""A `Path`, or a `UPath` for a URL."""


def as_path(location: str) -> AnyPath:
    # Other processes write there too, so a listing must never come from a cache.
    return UPath(location, use_listings_cache=False) if "://" in location else Path(location).expanduser().absolute()


class Folder:
    """As a worker uses it."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __str__(self) -> str:
        return self._location

    def read(self, name: str, start: int, end: int) -> bytes:
        file = UPath(self._location) / name
        return file.fs.cat_file(file.path, start=start, end=end)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A local folder whose new files end up in this one."""
        if self._is_local():
            yield as_path(self._location)
            return
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
            for file in Path(temporary).iterdir():
                self.upload(file)

    def upload(self, file: Path) -> None:
        with file.open("rb") as source, (as_path(self._location) / file.name).open("wb") as destination:
            shutil.copyfileobj(source, destination, 1 << 24)

    def _is_local(self) -> bool:
        return "://" not in self._location


def digest(file: AnyPath) -> str:
    hasher = xxhash.xxh3_128()
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            hasher.update(block)
    return hasher.hexdigest()


def flush(path: AnyPath) -> None:
    if isinstance(path, Path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: AnyPath, text: str) -> None:
    # An object in a bucket appears whole anyway.
    partial = path.with_name(f"{path.name}.partial") if isinstance(path, Path) else path
    partial.write_text(text, encoding="utf-8")
    if partial != path:
        flush(partial)
        partial.replace(path)
        flush(path.parent)


def move(source: AnyPath, destination: AnyPath) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        shutil.move(source, destination)
    else:
        # A file at a time: a recursive move also tries to copy the folder, which S3 does not have.
        for file in source.fs.find(source.path):
            moved = destination.path + file.removeprefix(source.path)
            source.fs.makedirs(moved.rpartition("/")[0], exist_ok=True)
            source.fs.mv(file, moved)
        remove_folder(source)


def remove_folder(folder: AnyPath) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    # Files first. A recursive removal has no order, and an S3 server on a disk refuses a folder that is not empty.
    if files := folder.fs.find(folder.path):
        folder.fs.rm(files)
    if folder.exists():
        folder.fs.rm(folder.path, recursive=True)
