"""A policy sharded over the default process group with FSDP2."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor import Shard as ShardPlacement
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from verl_like.config.plan import MemoryPlan
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.learner.policy import ScoredStates, Shard, SpreadOverRanks, stored_dtype, whole_forward
from verl_like.learner.ulysses import join_split, split_forward
from verl_like.models.files import ModelFiles
from verl_like.models.language_model import LanguageModel
from verl_like.models.loading import build_without_weights, choose_trained, load_weights, vision_of
from verl_like.records import Pack


class Meshes:
    """Sequence-parallel ranks are neighbours, and are sharded over like any others: their gradients just add up."""

    def __init__(self, plan: MemoryPlan, device: torch.device) -> None:
        assert plan.sharding is not None
        self.device, size, split = device, plan.sharding.fsdp_size, plan.sequence_parallel_size
        hybrid = init_device_mesh(device.type, (dist.get_world_size() // size, size), mesh_dim_names=("copy", "shard"))
        self.shard = hybrid["shard"]
        self.weights = hybrid if hybrid.size(0) > 1 else self.shard
        self.is_first_copy = hybrid.get_local_rank("copy") == 0
        self.sequence = dist.new_subgroups(split)[0] if split > 1 else None


class _Root(nn.Module):
    """Backbone and head are called apart, and FSDP needs one outermost call. It holds the embedding and the head."""

    def __init__(self, module: PreTrainedModel, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module, device

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class ShardedPolicy(SpreadOverRanks):
    def __init__(self, config: Config, files: ModelFiles, plan: MemoryPlan, meshes: Meshes, *, trains: bool) -> None:
        dtype, self._meshes = getattr(torch, plan.dtype), meshes
        super().__init__(meshes.device, meshes.shard.get_group())
        # With offload, the shard may not fit the device.
        on_host = DeviceMesh.from_group(meshes.shard.get_group(), "cpu")
        module, rows = _load_own_rows(config, files, stored_dtype(config, dtype, trains), on_host)
        module.requires_grad_(trains)
        self.adapted = choose_trained(module, config)
        self._root: Any = _shard(_Root(module, meshes.device), plan, meshes, trains)
        while rows:
            owner, name, own_rows = rows.pop()
            if len(local := getattr(owner, name).to_local().detach()):
                local.copy_(own_rows)

        vision = vision_of(module, files, config, self.most_on_any_rank)
        self.model = LanguageModel(module, dtype, config.data.max_length, self._root, vision)
        self.end_pass()
        if meshes.sequence is not None and not self.model.shares_prompts:
            raise ConfigError(
                f"{type(module).__name__} cannot split sequences. Set actor.ulysses_sequence_parallel_size=1."
            )
        self._parameters: dict[str, Any] = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.masters = {name: self._master(p, not config.trainer.val_only) for name, p in self._parameters.items()}

    def forward(self, pack: Pack) -> ScoredStates:
        if self._meshes.sequence is not None:
            return split_forward(self.model, pack, self._meshes.sequence)
        return whole_forward(self.model, pack)

    def join(self, values: Tensor, states: ScoredStates, pack: Pack) -> Tensor:
        return join_split(values, states, pack, self._meshes.sequence)

    def end_pass(self) -> None:
        # Without a backward pass the root stays gathered, and would not see the next change to its shards.
        self._root.reshard()

    def masters_changed(self) -> None:
        pass

    def whole_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            yield name, parameter.detach().to(self._meshes.device, dtype).full_tensor()

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        parameters: dict[str, Any] = dict(self.model.module.named_parameters())
        return (
            (name, p.to(self._meshes.device).full_tensor()) for name, p in parameters.items() if not p.requires_grad
        )

    def _master(self, parameter: DTensor, has_gradient: bool) -> Shard:
        master = parameter.to_local().detach()
        if has_gradient:
            # FSDP adds into a gradient that is already there, so the optimizer can work on plain local tensors.
            parameter.grad = gradient = torch.zeros_like(parameter)
            assert isinstance(gradient, DTensor)
            master.grad = gradient.to_local()
        return Shard.of_rows(master, _first_row(len(parameter), self._meshes.shard), len(parameter))


def _first_row(num_rows: int, mesh: DeviceMesh) -> int:
    return min(math.ceil(num_rows / mesh.size()) * mesh.get_local_rank(), num_rows)


def _shard(root: _Root, plan: MemoryPlan, meshes: Meshes, trains: bool) -> nn.Module:
    assert plan.sharding is not None
    on_host = plan.sharding.param_offload or (plan.takes_turns and not trains)
    offload = CPUOffloadPolicy(meshes.device.type != "cpu") if on_host else OffloadPolicy()
    precision = MixedPrecisionPolicy(getattr(torch, plan.dtype), torch.float32, cast_forward_inputs=False)
    layers = [layer for layer in root.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for unit in [*layers, root]:
        options = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": unit is not root}
        fully_shard(unit, mesh=meshes.weights, **options)  # type: ignore[call-overload]
        assert isinstance(unit, FSDPModule)
        # Loss weights already hold the denominator. Gloo and FlagCX lack the scaled sum that FSDP would choose.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
    return root


def _load_own_rows(
    config: Config, files: ModelFiles, dtype: torch.dtype, mesh: DeviceMesh
) -> tuple[PreTrainedModel, list[tuple[nn.Module, str, Tensor]]]:
    """A model whose parameters are untouched memory, and this rank's rows of each.

    transformers reads only a rank's rows where it finds a DTensor, also for weights that it has to convert.
    """
    architecture: Any = type(build_without_weights(files, config.model))

    def as_dtensor(parameter: Tensor) -> Tensor:
        # transformers cannot stack no experts, so a rank without rows takes some columns, which go unused.
        dim = 0 if _first_row(len(parameter), mesh) < len(parameter) else parameter.ndim - 1
        return distribute_tensor(parameter.data, mesh, [ShardPlacement(dim)], src_data_rank=None)

    def init_with_dtensors(module: Any, *args: Any, **kwargs: Any) -> None:
        module.__class__ = architecture
        architecture.__init__(module, *args, **kwargs)
        _replace_parameters(module, as_dtensor)

    members = {"__init__": init_with_dtensors, "__module__": architecture.__module__}
    module = load_weights(
        files, config.model, dtype, torch.device("cpu"), type(architecture.__name__, (architecture,), members)
    )
    rows = [(owner, name, parameter.detach().to_local()) for owner, name, parameter in _slots(module)]
    _replace_parameters(module, lambda parameter: torch.empty(parameter.shape, dtype=dtype))
    return module, rows


def _slots(module: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [(owner, *named) for owner in module.modules() for named in owner.named_parameters(recurse=False)]


def _replace_parameters(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Tied weights stay tied."""
    replaced = {parameter: nn.Parameter(replace(parameter)) for parameter in module.parameters()}
    for owner, name, parameter in _slots(module):
        setattr(owner, name, replaced[parameter])
