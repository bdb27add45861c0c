"""A row's images: where their files wait, and how a file becomes upright RGB pixels."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import xxhash

from verl_like.config.schema.data import MAX_IMAGE_PIXELS
from verl_like.data.columns import RowError, is_blank, preview
from verl_like.data.store import Span, Store
from verl_like.errors import DataError

MAX_FILE_BYTES = 2**28
# Pillow knows more, but hands some of them to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# How `datasets` names the images of a zipped folder.
_IN_ARCHIVE = re.compile(r"zip://(?P<member>.+)::(?P<archive>.+)")

Location = str | Span
"""A path, or a place in the store."""


def read_images(cell: Any, folder: Path, paths_last: bool) -> list[bytes | Path]:
    """Relative paths start at `folder`. Files that may not last are read now."""
    if isinstance(cell, str) and cell.startswith("["):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise RowError(f"the images look like a list but are not JSON ({error}).") from error
    values = map(_unwrap, cell if type(cell) is list else [cell])
    return [_read_image(value, folder, paths_last) for value in values if not is_blank(value)]


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict) and (keys := [key for key in ("bytes", "path", "image") if key in value]):
        return _unwrap(value[next((key for key in keys if value[key]), keys[0])])
    return value


def _read_image(value: Any, folder: Path, paths_last: bool) -> bytes | Path:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise RowError(f"an image must be bytes, a path or a data URL, but one is {preview(value)}.")
    if value.startswith(("http://", "https://")):
        raise RowError(f"images are not downloaded, and one is {preview(value)}. Save it, and give its path.")
    try:
        if value.startswith("data:"):
            return base64.b64decode(value.partition(",")[2])
        in_archive = _IN_ARCHIVE.fullmatch(value)
        name = in_archive["archive"] if in_archive else value.removeprefix("file://")
        path = folder.absolute() / os.path.expanduser(name)  # noqa: PTH111
        if not path.is_file():
            raise RowError(f"image not found: {path}. A relative path starts at {folder.absolute()}.")
        if in_archive:
            with _open_archive(path, path.stat().st_ctime_ns).open(in_archive["member"]) as member:
                return member.read(MAX_FILE_BYTES)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RowError(f"the image {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Make it smaller.")
        return path if paths_last else path.read_bytes()
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise RowError(f"the image {preview(value)} cannot be read: {error!s:.80}.") from error


@functools.lru_cache(1)
def _open_archive(path: Path, version: int) -> zipfile.ZipFile:
    """Opening reads the list of all its files, which is too much for each of them."""
    return zipfile.ZipFile(path)


def read_file(store: Store, location: Location) -> bytes:
    if not isinstance(location, str):
        return store.read(location)
    try:
        return Path(location).read_bytes()
    except OSError as error:
        raise DataError(f"The image {location} cannot be read: {error.strerror}.") from error


@dataclass(frozen=True)
class StoredFile:
    """Read only when it is needed. Another process receives the bytes, since it may not see the file."""

    store: Store
    location: Location
    key: int

    def __bytes__(self) -> bytes:
        data = read_file(self.store, self.location)
        if file_key(data) != self.key:
            raise DataError(f"The image {self.location} changed during the run. Restore it, or start a new run.")
        return data

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)


def file_key(data: bytes) -> int:
    return xxhash.xxh3_128_intdigest(data)


def decode(data: bytes) -> PIL.Image.Image:
    """Upright and in RGB, with white behind what is transparent."""
    try:
        image: PIL.Image.Image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:  # known from the header alone
            raise PIL.Image.DecompressionBombError
        image.load()
        # Cameras write odd tags. Pillow trips over them when it writes them back, after it has turned the image.
        with contextlib.suppress(Exception):
            PIL.ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("I", "F"):
            raise RowError("its pixels are floats or signed or 32-bit numbers, with no set value for white")
        if image.mode.startswith("I;16"):  # converting 16 bits would clip them, and not scale them
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except RowError:
        raise
    except PIL.Image.DecompressionBombError:
        raise RowError(f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise RowError(f"it is not a file of a known type ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders share no error type
        raise RowError(f"it is damaged ({error})") from error
