"""A stage with its gradients and master weights.

Megatron's distributed-optimizer buffers give each data-parallel rank a range of the flattened parameters: they reduce
gradients into it, and gather weights from it. That range is held here as blocks of transformers' weights, so the
optimizer and checkpoints are the ones that FSDP2 uses.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from verl_like.config.plan import MemoryPlan
from verl_like.config.schema import Config
from verl_like.learner.megatron.mapping import Block, within
from verl_like.learner.megatron.stage import Stage
from verl_like.learner.megatron.weight_files import StoredWeights
from verl_like.learner.policy import ScoredStates, Shard, SpreadOverRanks, by_name
from verl_like.learner.ulysses import join_split, own_states
from verl_like.models.files import ModelFiles
from verl_like.models.loading import build_without_weights
from verl_like.records import Pack


class MegatronPolicy(SpreadOverRanks):
    adapted = None

    def __init__(self, config: Config, files: ModelFiles, plan: MemoryPlan, device: torch.device, *, trains: bool):
        assert plan.megatron is not None
        super().__init__(device)
        self._path, self._offload = files.path, plan.megatron.param_offload
        self.skeleton = build_without_weights(files, config.model, config.actor.freeze_vision_tower)
        self.model: Any = Stage(self.skeleton, config, files, plan.megatron, getattr(torch, plan.dtype), device)
        self.masters: dict[str, Shard] = {}
        self._apart: list[tuple[Tensor, Tensor, Tensor]] = []  # a master, and its ranges of weights and gradients
        self._parallel: Any = None
        self._is_alone = dist.get_world_size() == 1  # a collective call would still copy the buffers
        stored = StoredWeights(files.path, self.model.weight_map.shapes)
        if trains:
            settings = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
            self._parallel = DistributedDataParallel(self.model.config, settings, self.model)
            self._load_masters(stored)
        else:
            self.model.requires_grad_(False)
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                for block, span in within(self.model.weight_map.blocks(name)[0], 0, parameter.numel()):
                    parameter.view(-1)[span] = stored.read(block).flatten()
        self.masters_changed()
        with self.running(trains=False):
            self.model.choose_tower_kernels()

    def forward(self, pack: Pack) -> ScoredStates:
        """Before the last stage, the states are those that the next one takes."""
        states = self.model(pack)
        if not self.model.post_process:
            return ScoredStates(states, slice(0))
        return own_states(states, pack, self.model.cp_group.rank())

    def join(self, values: Tensor, states: ScoredStates, pack: Pack) -> Tensor:
        return join_split(values, states, pack, self.model.cp_group if self.model.cp_group.size() > 1 else None)

    def end_pass(self) -> None:
        pass

    @contextlib.contextmanager
    def running(self, trains: bool) -> Iterator[None]:
        """Around all packs of a pass. Gradients are reduced once, at its end."""
        self._enter_device()
        if trains:
            self._parallel.zero_grad_buffer()
        yield
        if trains:
            if not self._is_alone:
                finalize_model_grads([self._parallel])
            for master, _, gradient in self._apart if self._offload else ():
                master.grad.copy_(gradient)  # type: ignore[union-attr]
        self._leave_device()

    def masters_changed(self) -> None:
        if self._parallel is not None and not self._offload:
            self._gather_weights()

    def whole_weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, shards in by_name(self.masters).items():
            whole = torch.zeros(shards[0].whole_shape, dtype=dtype, device=self._device)
            for shard in shards:
                if not shard.is_copy:
                    whole[shard.index] = shard.tensor
            # Each byte is 0 on all ranks but one. A sum of floats would lose the sign of a zero.
            dist.all_reduce(whole.view(torch.uint8))
            yield name, whole

    def frozen_weights(self) -> Iterator[tuple[str, Tensor]]:
        """As they are stored. No other rank takes part."""
        stored = StoredWeights(self._path, shapes := self.model.weight_map.shapes)
        for name in (name for name in shapes if name not in self.masters):
            yield name, stored.read(Block(name, (0,) * len(shapes[name]), shapes[name]))

    def _load_masters(self, stored: StoredWeights) -> None:
        stage, ranges = self.model, dict(self._own_ranges())
        named: dict[str, list[Shard]] = {name: [] for name, p in self.skeleton.named_parameters() if p.requires_grad}
        for name, parameter in stage.named_parameters():
            blocks, is_replicated = stage.weight_map.blocks(name)
            is_copy = (is_replicated and stage.tp_group.rank() > 0) or getattr(parameter, "shared", False)
            for block, span in within(blocks, *ranges.get(parameter, (0, 0))):
                weight, gradient = (
                    flat.view(-1)[span].view(block.shape) for flat in (parameter.data, parameter.main_grad)
                )
                master = torch.empty(block.shape) if self._offload else weight.float()
                master.copy_(stored.read(block)).grad = torch.zeros_like(master) if self._offload else gradient
                if master is not weight:
                    self._apart.append((master, weight, gradient))
                named[block.name].append(Shard(master, block.start, stage.weight_map.shapes[block.name], is_copy))
        for name, shards in named.items():
            if not shards:  # Every rank knows every weight, if only by a block of no rows.
                num_rows, *row_shape = stage.weight_map.shapes[name]
                nothing = torch.empty(0, *row_shape, device="cpu" if self._offload else self._device)
                nothing.grad = torch.empty_like(nothing)
                shards.append(Shard.of_rows(nothing, 0, num_rows))
            self.masters |= {f"{name}@{at}" if at else name: shard for at, shard in enumerate(shards)}

    def _own_ranges(self) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        """Counted from each parameter's first value. They may reach past either of its ends."""
        for buffer in self._buffers:
            for parameter, (offset, _, bucket) in buffer.param_index_map.items():
                (begin, end), group = buffer.bucket_indices[bucket], buffer.data_parallel_group
                low = begin + (size := (end - begin) // group.size()) * group.rank() - offset
                yield parameter, (low, low + size)

    @property
    def _buffers(self) -> list[Any]:
        return self._parallel.buffers + self._parallel.expert_parallel_buffers

    def _gather_weights(self) -> None:
        for master, weight, _ in self._apart:
            weight.copy_(master)
        if not self._is_alone:
            self._parallel.start_param_sync()

    def _enter_device(self) -> None:
        if self._offload and self._parallel is None:
            self.model.to(self._device)
        elif self._offload:
            for flat in (flat for buffer in self._buffers for flat in (buffer.param_data, buffer.grad_data)):
                flat.untyped_storage().resize_(flat.nbytes)
                flat.zero_()
            self._gather_weights()

    def _leave_device(self) -> None:
        """The weights need no saving: the masters are on the host."""
        if self._offload and self._parallel is None:
            self.model.cpu()
        elif self._offload:
            for flat in (flat for buffer in self._buffers for flat in (buffer.param_data, buffer.grad_data)):
                flat.untyped_storage().resize_(0)
