"""A Hugging Face folder, read a block at a time and written a file at a time."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from verl_like.batching import batches_up_to
from verl_like.errors import ConfigError
from verl_like.learner.megatron.mapping import Block
from verl_like.learner.state_files import FILE_BYTES
from verl_like.models.files import explain_loading


class StoredWeights:
    def __init__(self, path: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` are those of the parameters in memory. Of a hub model, only the files that are read are fetched."""
        self._path, self._shapes = path, shapes
        self._opened: dict[str, Any] = {}
        with explain_loading(f"model.path={path}, whose weights Megatron needs as safetensors"):
            if index := cached_file(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
                self._files = json.loads(Path(index).read_text())["weight_map"]
            else:
                self._files = dict.fromkeys(self._open(SAFE_WEIGHTS_NAME).keys(), SAFE_WEIGHTS_NAME)

    def read(self, block: Block) -> Tensor:
        name, start, shape, whole = *block, self._shapes[block.name]
        if name not in self._files and (experts := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            # Stacked in memory, and apart on disk. A block lies within one expert's gate, up or down.
            parts = experts[2].split("_")
            whole = whole[1] // len(parts), whole[2]
            part, row = divmod(start[1], whole[0])
            name, start, shape = f"{experts[1]}.{start[0]}.{parts[part]}_proj.weight", (row, start[2]), shape[1:]
        elif name not in self._files:
            name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        with explain_loading(f"model.path={self._path}"):
            stored = self._open(self._files[name]).get_slice(name) if name in self._files else None
        if stored is None or tuple(stored.get_shape()) != whole:
            raise ConfigError(
                f"model.path={self._path} lacks a weight {name} of shape {list(whole)}. Check that it is a whole "
                "causal language model, and that model.override_config fits it."
            )
        return stored[tuple(slice(at, at + size) for at, size in zip(start, shape, strict=True))].reshape(block.shape)

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            self._opened[file] = safe_open(cached_file(self._path, file), "pt")
        return self._opened[file]


def write_weights(folder: Path, skeleton: PreTrainedModel, weights: Iterator[tuple[str, Tensor]]) -> None:
    """Under the names that `save_pretrained` gives them. `weights` come in the order of the skeleton's parameters."""
    batches = list(batches_up_to(skeleton.parameters(), FILE_BYTES, lambda parameter: 4 * parameter.numel()))
    files: dict[str, str] = {}
    for number, batch in enumerate(batches, 1):
        file = f"model-{number:05}-of-{len(batches):05}.safetensors" if len(batches) > 1 else SAFE_WEIGHTS_NAME
        in_memory = {name: weight.cpu() for _, (name, weight) in zip(batch, weights, strict=False)}
        stored = {name: weight.contiguous() for name, weight in revert_weight_conversion(skeleton, in_memory).items()}
        save_file(stored, folder / file, {"format": "pt"})
        files |= dict.fromkeys(stored, file)
    if len(batches) > 1:
        index = {"metadata": {"total_size": 4 * skeleton.num_parameters()}, "weight_map": files}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
