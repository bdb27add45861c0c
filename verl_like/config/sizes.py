"""Estimates of the memory that a run's parts take on one device."""

import os
from dataclasses import dataclass

from verl_like.config.plan import Layout, MegatronSplit, ModelShape, Sharding
from verl_like.config.schema import Config

KERNEL_SWITCH = "VERL_LIKE_KERNELS"
USABLE_SHARE = 0.85
# One GPU has no communication buffers, and with the embedded engine its allocator hardly fragments.
USABLE_SHARE_ALONE = 0.9
# Past this share of a device, what is always there leaves too little for packs and K/V.
CROWDED_SHARE = 0.7


@dataclass(frozen=True)
class Limits:
    """The sizes past which a device gets no faster."""

    pack_tokens: int
    head_chunk_logits: int
    num_seqs: int


LIMITS = {"cpu": Limits(768, 2**24, 128), "cuda": Limits(16384, 2**30, 1024)}


@dataclass(frozen=True)
class Sizes:
    """Bytes on one learner's device."""

    config: Config
    shape: ModelShape
    layout: Layout
    width: int
    takes_turns: bool = False
    offloads_moments: bool = False

    @property
    def has_kernels(self) -> bool:
        choice = os.getenv(KERNEL_SWITCH) or self.config.target.env.get(KERNEL_SWITCH) or "1"
        return self.layout.device.type != "cpu" and self.width == 2 and choice == "1"

    @property
    def usable(self) -> int:
        is_alone = self.has_kernels and not (self.engine_weights or self.config.actor.uses_megatron)
        return int(self.layout.device.memory_bytes * (USABLE_SHARE_ALONE if is_alone else USABLE_SHARE))

    @property
    def master_width(self) -> int:
        return 2 if self.config.model.is_pure_bfloat16 else 4

    @property
    def idle_gradients(self) -> int:
        """What is free outside an update."""
        return self.takes_turns * self.shape.num_trainable * self.master_width

    @property
    def most_rows(self) -> int:
        config = self.config
        most = config.rollout.max_num_seqs or LIMITS[self.layout.device.type].num_seqs
        return most if config.data.val_files else min(most, config.step_size * config.rollout.n)

    @property
    def graph_memory(self) -> int:
        """The logits and probabilities of a decode step, which its CUDA graph keeps while the engine sleeps."""
        is_embedded = self.has_kernels and not (self.uses_servers or self.config.rollout.servers)
        sorts = any(own.top_p < 1 and not own.top_k for own in (self.config.rollout, self.config.rollout.val_kwargs))
        return is_embedded * self.most_rows * (48 if sorts else 12) * self.shape.vocabulary_size

    @property
    def gathered_key(self) -> int:
        """In flash attention's backward pass: K/V, its gradient for each query head, and their sum in two types."""
        return self.width * (4 * self.shape.kv_size + 2 * self.shape.query_size) + 4 * self.shape.kv_size

    @property
    def weights(self) -> int:
        return self.shape.num_parameters * self.width

    @property
    def uses_servers(self) -> bool:
        return self.config.rollout.name in ("vllm", "sglang")

    @property
    def engine_weights(self) -> int:
        """Nothing, where the embedded engine runs the learner's own model, or the servers are someone else's."""
        config, offload = self.config, self.config.actor.fsdp_config
        if self.uses_servers or config.rollout.servers:
            return 0 if config.rollout.servers else self.weights // config.rollout.tensor_model_parallel_size
        has_own_model = offload.param_offload or offload.optimizer_offload or config.actor.uses_megatron
        return self.weights if has_own_model or self.layout.num_learners + self.layout.num_engines > 1 else 0

    @property
    def engine_in_training(self) -> int:
        is_away = self.layout.num_engines or (self.uses_servers and self.config.rollout.free_cache_engine)
        return 0 if is_away else self.engine_weights

    def resident(self, sharding: Sharding | None) -> int:
        """Frozen weights in the compute type, and in the masters' type those, gradients and Adam's two moments."""
        shape, has_reference = self.shape, self.config.needs_reference and not self.config.model.uses_lora
        frozen, reference = (shape.num_parameters - shape.num_trainable) * self.width, has_reference * self.weights
        trained = shape.num_trainable * self.master_width
        if sharding is None:
            copy = shape.num_trainable * self.width * (self.width != self.master_width)
            in_turn = max(trained, reference) if self.takes_turns else trained + reference
            return frozen + copy + trained * (1 if self.offloads_moments else 3) + in_turn + self.engine_in_training
        state = frozen + (0 if self.takes_turns else reference) + trained * (2 if sharding.optimizer_offload else 4)
        # The embedding, the head and two layers are whole at a time, with their gradients.
        gathered = (
            4 * self.width * (shape.vocabulary_size * shape.hidden_size + shape.num_parameters // shape.num_layers)
        )
        return (0 if sharding.param_offload else state // sharding.fsdp_size) + gathered + self.engine_in_training

    def resident_in_megatron(self, split: MegatronSplit) -> int:
        """A device has its part of the weights and gradients whole. Masters and moments are dealt over all devices."""
        shape, devices = self.shape, self.layout.num_learners
        experts = min(
            3 * shape.num_layers * shape.num_experts * shape.expert_size * shape.hidden_size, shape.num_parameters
        )
        part = (shape.num_parameters - experts) // split.tensor + experts // (split.expert * split.expert_tensor)
        per_weight, per_master = self.width + 4, 0
        if not split.param_offload:
            per_weight += self.config.needs_reference * self.width
            per_master = (0 if self.width == 4 else 4) + (0 if split.optimizer_offload else 8)
        return (
            part * per_weight // split.pipeline + shape.num_trainable * per_master // devices + self.engine_in_training
        )

    def head(self, free: int, is_fused: bool) -> tuple[int, int]:
        """The tokens of a chunk, and its bytes."""
        shape, device = self.shape, self.layout.device.type
        tokens = max(
            min(LIMITS[device].head_chunk_logits, free // (16 if is_fused else 64)) // shape.vocabulary_size, 16
        )
        logits = (self.width if is_fused or device == "cpu" else 16) * tokens * shape.vocabulary_size
        has_gradient = device != "cpu" and not self.config.model.uses_lora
        return tokens, logits + has_gradient * self.width * shape.vocabulary_size * shape.hidden_size

    def layer(self, is_lean: bool) -> int:
        """What a layer keeps for one token. Lean ones, compiled or the CPU's, keep no more than their products need."""
        shape, width = self.shape, self.width
        kept = width * (4 * shape.hidden_size + 2 * shape.query_size + 2 * shape.kv_size + 3 * shape.mlp_size)
        if is_lean:
            return kept + width * (shape.query_size + shape.kv_size) * (shape.has_head_norms and self.has_kernels)
        return kept + 8 * shape.hidden_size + width * (shape.query_size + 2 * shape.kv_size + shape.mlp_size)

    def activations(self, recompute: bool, megatron: MegatronSplit | None = None, is_compiled: bool = False) -> int:
        """What the backward pass keeps for one token. A pipeline saves nothing: each stage has packs in flight."""
        shape, width = self.shape, self.width
        is_lean_on_cpu = self.layout.device.type == "cpu" and self.layout.num_learners == 1 and not megatron
        layer = self.layer(is_lean_on_cpu or (is_compiled and self.has_kernels and not shape.num_experts))
        whole = shape.num_layers * (width * shape.hidden_size if recompute else layer) + 2 * layer
        whole //= megatron.tensor if megatron and megatron.sequence_parallel else 1
        return whole + width * shape.tower_activations[recompute]

    def offload_choices(self, setting: bool | None) -> list[bool]:
        # A CPU has no other memory to offload to.
        return [False, True] if setting is None and self.layout.device.type != "cpu" else [bool(setting)]
