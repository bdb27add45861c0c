"""A rank's shards <-> safetensors files. Each tensor's metadata says which block it is, so any layout can load it."""

import json
import math
from collections.abc import Mapping, Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from verl_like.batching import batches_up_to
from verl_like.errors import CheckpointError
from verl_like.learner.policy import Shard, by_name
from verl_like.storage import Folder, digest

# Bounds the host memory that writing from a GPU takes.
FILE_BYTES = 2 << 30
ADVICE = "A checkpoint needs the architecture and LoRA settings that wrote it."


def write_state(folder: Folder, rank: int, shards: Mapping[str, Shard]) -> dict[str, str]:
    """Returns each file's digest, by name."""
    digests = {}
    parts = batches_up_to(shards.items(), FILE_BYTES, lambda named: named[1].tensor.nbytes)
    for number, part in enumerate(map(dict, parts)):
        places = {key: json.dumps([shard.start, shard.whole_shape]) for key, shard in part.items()}
        with folder.staging() as local:
            file = local / f"state-{rank:05}-{number:03}.safetensors"
            try:
                save_file({key: shard.tensor.contiguous() for key, shard in part.items()}, file, places)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            digests[file.name] = digest(file)
    return digests


def read_state(folder: Folder, files: Sequence[str], shards: Mapping[str, Shard]) -> None:
    """Fills every one of `shards`, reading only the rows that it needs, wherever the folder is."""
    named, kinds = by_name(shards), {key.partition("/")[0] for key in shards}
    missing = {id(shard): shard.tensor.numel() for shard in shards.values()}
    for file in files:
        data_start = 8 + int.from_bytes(folder.read(file, 0, 8), "little")
        header = json.loads(folder.read(file, 8, data_start))
        for key, place in header.pop("__metadata__").items():
            if key.partition("/")[0] not in kinds:  # the optimizer's, for a reader that wants only weights
                continue
            name, shape, (start, whole_shape) = key.partition("@")[0], header[key]["shape"], json.loads(place)
            if name not in named or named[name][0].whole_shape != tuple(whole_shape):
                raise CheckpointError(f"{name} in {folder} does not fit this model. {ADVICE}")
            for shard in named[name]:
                if missing[id(shard)] <= 0:  # every rank's file has each step count
                    continue
                common = [
                    (max(at, own.start), min(at + size, own.stop))
                    for at, size, own in zip(start, shape, shard.index, strict=True)
                ]
                if all(low < high for low, high in common):
                    rows, *rest = _relative(common, start)
                    dtype = torch.bfloat16 if header[key]["dtype"] == "BF16" else torch.float32
                    offset = data_start + header[key]["data_offsets"][0]
                    row_bytes = dtype.itemsize * math.prod(shape[1:])
                    raw = folder.read(file, offset + rows.start * row_bytes, offset + rows.stop * row_bytes)
                    values = torch.frombuffer(bytearray(raw), dtype=dtype).view(-1, *shape[1:])[(slice(None), *rest)]
                    shard.tensor[_relative(common, shard.start)] = values
                    missing[id(shard)] -= values.numel()
    if lacking := [key for key, shard in shards.items() if missing[id(shard)] > 0]:
        raise CheckpointError(f"{folder} lacks {lacking[0].partition('@')[0]}. {ADVICE}")


def _relative(block: list[tuple[int, int]], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(low - at, high - at) for (low, high), at in zip(block, origin, strict=True))
