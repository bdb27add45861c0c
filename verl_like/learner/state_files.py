"""A rank's shards <-> safetensors files. Each tensor's metadata says which rows it is, so any layout can load it."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from verl_like.batching import batches_up_to
from verl_like.errors import CheckpointError
from verl_like.learner.policy import Shard
from verl_like.storage import Folder, digest

# Bounds the host memory that writing from a GPU takes.
FILE_BYTES = 2 << 30
ADVICE = "A checkpoint needs the architecture and LoRA settings that wrote it."


def write_state(folder: Folder, rank: int, shards: Mapping[str, Shard]) -> dict[str, str]:
    """Returns each file's digest, by name."""
    digests = {}
    parts = batches_up_to(shards.items(), FILE_BYTES, lambda named: named[1].tensor.nbytes)
    for number, part in enumerate(map(dict, parts)):
        rows = {name: f"{shard.first_row}/{shard.total_rows}" for name, shard in part.items()}
        with folder.staging() as local:
            file = local / f"state-{rank:05}-{number:03}.safetensors"
            try:
                save_file({name: shard.tensor.contiguous() for name, shard in part.items()}, file, rows)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            digests[file.name] = digest(file)
    return digests


def read_state(folder: Folder, files: Sequence[str], shards: Mapping[str, Shard]) -> None:
    """Fills every one of `shards`, reading only the bytes that it needs, wherever the folder is."""
    missing = {name: len(shard.tensor) for name, shard in shards.items()}
    for file in files:
        data_start = 8 + int.from_bytes(folder.read(file, 0, 8), "little")
        header = json.loads(folder.read(file, 8, data_start))
        for name, rows in header.pop("__metadata__").items():
            (num_rows, *row_shape), (first_row, total_rows) = header[name]["shape"], map(int, rows.split("/"))
            shard = shards.get(name)
            if shard is None or (shard.total_rows, *shard.tensor.shape[1:]) != (total_rows, *row_shape):
                raise CheckpointError(f"{name} in {folder} does not fit this model. {ADVICE}")
            start = max(first_row, shard.first_row)
            end = min(first_row + num_rows, shard.first_row + len(shard.tensor))
            if start < end and missing[name] > 0:  # every rank's file has each step count
                row_bytes = 4 * math.prod(row_shape)
                offset = data_start + header[name]["data_offsets"][0] - first_row * row_bytes
                values = np.frombuffer(folder.read(file, offset + start * row_bytes, offset + end * row_bytes), "<f4")
                shard.tensor[start - shard.first_row : end - shard.first_row] = torch.tensor(values).view(
                    -1, *row_shape
                )
                missing[name] -= end - start
    if lacking := [name for name, count in missing.items() if count > 0]:
        raise CheckpointError(f"{folder} lacks {lacking[0]}. {ADVICE}")
