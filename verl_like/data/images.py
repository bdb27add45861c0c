"""A row's images: where their files wait, and how a file becomes upright RGB pixels."""

import base64
import io
import json
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import xxhash

from verl_like.config.schema.data import MAX_IMAGE_PIXELS
from verl_like.data.columns import RowError, is_blank, preview
from verl_like.errors import DataError

MAX_FILE_BYTES = 2**28
# Pillow knows more, but hands some of them to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

Location = str | list[int]
"""A path, or an offset and a length in the store's own file."""


def read_images(cell: Any, folder: Path | None) -> list[bytes | Path]:
    """`folder` is the data file's. Without one, paths may lead into a cache that does not last, and are read now."""
    if isinstance(cell, str) and cell.startswith("["):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise RowError(f"the images look like a list but are not JSON ({error}).") from error
    return [] if is_blank(cell) else [_read_image(item, folder) for item in (cell if type(cell) is list else [cell])]


def _read_image(value: Any, folder: Path | None) -> bytes | Path:
    if isinstance(value, dict):
        return _read_image(value.get("bytes") or value.get("path") or value.get("image"), folder)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise RowError(f"an image must be bytes, a path or a data URL, but one is {preview(value)}.")
    if value.startswith(("http://", "https://")):
        raise RowError(f"images are not downloaded, and one is {preview(value)}. Save it, and give its path.")
    try:
        if value.startswith("data:"):
            return base64.b64decode(value.partition(",")[2])
        path = (folder or Path()).absolute() / os.path.expanduser(value.removeprefix("file://"))  # noqa: PTH111
        if not path.is_file():
            raise RowError(f"image not found: {path}. A relative path starts at the data file's folder.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RowError(f"the image {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Make it smaller.")
        return path if folder else path.read_bytes()
    except (OSError, ValueError) as error:
        raise RowError(f"the image {preview(value)} cannot be read: {error!s:.80}.") from error


class ImageStore:
    """Keeps the bytes that rows held in a nameless temporary file, so that they take no memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, image: bytes | Path) -> Location:
        if isinstance(image, Path):
            return str(image)
        try:
            location = [self._file.tell(), self._file.write(image)]
            self._file.flush()
        except OSError as error:
            raise DataError(f"Cannot keep the images in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from error
        return location

    def read(self, location: Location) -> bytes:
        if isinstance(location, list):
            return os.pread(self._file.fileno(), location[1], location[0])
        try:
            return Path(location).read_bytes()
        except OSError as error:
            raise DataError(f"The image {location} cannot be read: {error.strerror}.") from error


@dataclass(frozen=True)
class StoredFile:
    """Read only when it is needed. Another process receives the bytes, since it may not see the file."""

    store: ImageStore
    location: Location
    key: int

    def __bytes__(self) -> bytes:
        data = self.store.read(self.location)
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
        PIL.ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # converting 16 bits would clip them, and not scale them
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except PIL.Image.DecompressionBombError:
        raise RowError(f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise RowError(f"it is not a file of a known type ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders share no error type
        raise RowError(f"it is damaged ({error})") from error
