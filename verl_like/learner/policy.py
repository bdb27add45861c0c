"""A model as one learner holds it: whole here, and sharded in `fsdp2`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from verl_like.config.schema import Config
from verl_like.models.files import ModelFiles
from verl_like.models.language_model import LanguageModel
from verl_like.models.loading import choose_trained, load_weights, vision_of
from verl_like.records import Pack


@dataclass(frozen=True)
class Shard:
    """A block of a tensor. Its key is the tensor's name, and for a rank's further blocks of it, `name@1` and so on."""

    tensor: Tensor
    start: tuple[int, ...]
    whole_shape: tuple[int, ...]
    is_copy: bool = False
    """Another rank has the same values, and answers for them in the gradient's norm and in checkpoints."""

    @classmethod
    def of_rows(cls, tensor: Tensor, first_row: int, total_rows: int) -> "Shard":
        return cls(tensor, (first_row, *[0] * (tensor.ndim - 1)), (total_rows, *tensor.shape[1:]))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.tensor.shape, strict=True))


def by_name(shards: Mapping[str, Shard]) -> dict[str, list[Shard]]:
    named: dict[str, list[Shard]] = {}
    for key, shard in shards.items():
        named.setdefault(key.partition("@")[0], []).append(shard)
    return named


@dataclass(frozen=True)
class ScoredStates:
    hidden_states: Tensor
    labels: Tensor | slice
    """Which of the pack's labels they predict."""
    counts: bool = True
    """False for a stand-in that only keeps this rank's collective calls in step with the others'."""


class Policy(Protocol):
    model: LanguageModel
    adapted: Any
    """The PEFT model, with LoRA."""
    masters: dict[str, Shard]
    """This rank's trained weights in `model.master_dtype`, each with a gradient that backward passes add to."""

    def forward(self, pack: Pack) -> ScoredStates: ...

    def join(self, values: Tensor, states: ScoredStates, pack: Pack) -> Tensor:
        """One value for each of this rank's labels -> one for each of the pack's."""

    def end_pass(self) -> None: ...

    def masters_changed(self) -> None: ...

    def whole_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The trained weights, one at a time. Every rank must take all of them."""

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The others, likewise."""

    def total_norm(self, local_norm: Tensor) -> Tensor: ...

    def most_on_any_rank(self, count: int) -> int: ...


class SpreadOverRanks:
    """What the policies that span the default process group have in common."""

    def __init__(self, device: torch.device, one_copy: "dist.ProcessGroup | None" = None) -> None:
        """`one_copy` holds each weight once. By default, all ranks together do."""
        self._device, self._one_copy = device, one_copy

    def total_norm(self, local_norm: Tensor) -> Tensor:
        squares = local_norm.square().to(self._device)
        dist.all_reduce(squares, group=self._one_copy)
        return squares.sqrt()

    def most_on_any_rank(self, count: int) -> int:
        most = torch.tensor(count, device=self._device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)


class WholePolicy:
    def __init__(self, config: Config, files: ModelFiles, dtype: torch.dtype, device: torch.device, *, trains: bool):
        module = load_weights(files, config.model, stored_dtype(config, dtype, trains), device)
        module.requires_grad_(trains)
        self.adapted = choose_trained(module, config)
        self._parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self.masters = {name: _split_off_master(weight, config, dtype) for name, weight in self._parameters.items()}
        for parameter in module.parameters():
            parameter.data = parameter.data.to(dtype)
        # A dense gradient for the embedding would be a whole new table for each pack. On a GPU, a sparse one waits.
        for embedding in module.modules():
            if isinstance(embedding, nn.Embedding) and embedding.weight.requires_grad and device.type == "cpu":
                embedding.sparse = True
        self.model = LanguageModel(module, dtype, config.data.max_length, vision=vision_of(module, files, config))

    def forward(self, pack: Pack) -> ScoredStates:
        return whole_forward(self.model, pack)

    def join(self, values: Tensor, states: ScoredStates, pack: Pack) -> Tensor:
        return values

    def end_pass(self) -> None:
        pass

    def masters_changed(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.dtype != self.masters[name].tensor.dtype:
                parameter.data.copy_(self.masters[name].tensor)

    def whole_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            yield name, parameter.detach() if parameter.dtype == dtype else self.masters[name].tensor.to(dtype)

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, weight) for name, weight in self.model.module.named_parameters() if not weight.requires_grad)

    def total_norm(self, local_norm: Tensor) -> Tensor:
        return local_norm

    def most_on_any_rank(self, count: int) -> int:
        return count


def whole_forward(model: LanguageModel, pack: Pack) -> ScoredStates:
    hidden_states = model.packed_hidden_states(pack.token_ids, pack.positions, pack.families, pack.images)
    return ScoredStates(hidden_states.index_select(0, pack.scored), slice(None))


def stored_dtype(config: Config, dtype: torch.dtype, trains: bool) -> torch.dtype:
    """The type to load a model in."""
    return _master_dtype(config, dtype) if trains and not config.model.uses_lora else dtype


def _master_dtype(config: Config, dtype: torch.dtype) -> torch.dtype:
    return dtype if config.model.is_pure_bfloat16 or config.trainer.val_only else torch.float32


def _split_off_master(parameter: Any, config: Config, dtype: torch.dtype) -> Shard:
    """Leaves the parameter as a copy of type `dtype`, or as the master itself if their types are equal."""
    master = parameter.detach().to(_master_dtype(config, dtype))
    master.grad = parameter.main_grad = None if config.trainer.val_only else torch.zeros_like(master)
    parameter.register_post_accumulate_grad_hook(_move_gradient)
    parameter.data = master.to(dtype)
    return Shard.of_rows(master, 0, len(master))


def _move_gradient(parameter: Any) -> None:
    """Summing many packs' gradients in bfloat16 would lose the small ones."""
    if parameter.grad is not None:
        total = parameter.main_grad
        total.add_(parameter.grad.to(total.dtype) if parameter.grad.is_sparse else parameter.grad)
        parameter.grad = None


class Parked:
    """A frozen model's weights, which live on the host and are on the device only inside `with`."""

    def __init__(self, module: nn.Module) -> None:
        self._device = next(module.parameters()).device
        self._homes = {
            weight: torch.empty(weight.shape, dtype=weight.dtype, pin_memory=weight.is_cuda).copy_(weight)
            for weight in module.parameters()
        }
        self.__exit__()

    def __enter__(self) -> None:
        for weight, home in self._homes.items():
            weight.data = home.to(self._device, non_blocking=True)

    def __exit__(self, *_: object) -> None:
        for weight in self._homes:
            weight.data = weight.new_empty(0)
