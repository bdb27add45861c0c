"""Named tensors <-> safetensors files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from verl_like.errors import CheckpointError

# Bounds the host memory that writing from a GPU takes.
FILE_BYTES = 2 << 30


def write_state(folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
    names = []
    for number, part in enumerate(_parts(tensors)):
        names.append(f"state-{number:05}.safetensors")
        try:
            save_file(part, folder / names[-1])
        except SafetensorError as error:
            raise OSError(str(error)) from error
    return names


def read_state(files: list[Path], tensors: Mapping[str, Tensor]) -> None:
    """Fills every one of `tensors`."""
    advice = "A checkpoint needs the architecture and LoRA settings that wrote it."
    missing = set(tensors)
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 - not a dictionary
                tensor = stored.get_tensor(name)
                if name not in tensors or tensors[name].shape != tensor.shape:
                    raise CheckpointError(f"{name} in {file.parent} does not fit this model. {advice}")
                tensors[name].copy_(tensor)
                missing.discard(name)
    if missing:
        raise CheckpointError(f"{files[0].parent} lacks {min(missing)}. {advice}")


def _parts(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if part and size + tensor.nbytes > FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name] = tensor.contiguous()
        size += tensor.nbytes
    yield part
