"""Chooses what the user left unset, from the model's shape, the data and the devices."""

import itertools
import math
import os
from dataclasses import dataclass, replace
from typing import Literal

from verl_like.config.schema import Config
from verl_like.errors import ConfigError

GIB = 2**30
KERNEL_SWITCH = "VERL_LIKE_KERNELS"
USABLE_SHARE = 0.85
# One GPU has no communication buffers, and with the embedded engine its allocator hardly fragments.
USABLE_SHARE_ALONE = 0.9
# Past this share of a device, what is always there leaves too little for packs and K/V.
CROWDED_SHARE = 0.7
PURE_BFLOAT16_ADVICE = ", or with model.master_dtype=bfloat16"


@dataclass(frozen=True)
class Device:
    type: Literal["cpu", "cuda"]
    name: str
    memory_bytes: int
    has_bfloat16: bool


@dataclass(frozen=True)
class Layout:
    device: Device
    nnodes: int = 1
    learners_per_node: int = 1
    num_engines: int = 0
    """On devices of their own. With none, each learner's device also generates."""

    @property
    def num_learners(self) -> int:
        return self.nnodes * self.learners_per_node


@dataclass(frozen=True)
class ModelShape:
    num_parameters: int
    num_trainable: int
    num_layers: int
    hidden_size: int
    query_size: int
    kv_size: int
    mlp_size: int
    """Of the experts that one token uses."""
    vocabulary_size: int
    num_heads: int
    num_experts: int = 0
    expert_size: int = 0
    """The width of one expert."""
    tower_activations: tuple[int, int] = (0, 0)
    """Values that a trained vision tower keeps for an image token: as it is, and with recomputation."""
    has_head_norms: bool = False


@dataclass(frozen=True)
class Sharding:
    fsdp_size: int = 1
    param_offload: bool = False
    optimizer_offload: bool = False


@dataclass(frozen=True)
class MegatronSplit:
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    sequence_parallel: bool = False
    param_offload: bool = False
    optimizer_offload: bool = False

    def layers_per_stage(self, num_layers: int) -> int:
        """The last stage, which also has the output head, takes what is left."""
        return math.ceil(num_layers / self.pipeline)

    def __str__(self) -> str:
        parts = [f"TP {self.tensor}{' with SP' * self.sequence_parallel}", f"PP {self.pipeline}", f"CP {self.context}"]
        return "Megatron with " + ", ".join([*parts, f"EP {self.expert}"])


@dataclass(frozen=True)
class MemoryPlan:
    dtype: Literal["float32", "bfloat16"]
    token_budget: int
    """On each device."""
    head_chunk_tokens: int
    recompute: bool
    max_num_seqs: int
    peak_bytes: int
    sharding: Sharding | None = None
    """FSDP2's."""
    sequence_parallel_size: int = 1
    """A pack has this many devices' budgets. Under Megatron, it is the context-parallel size."""
    megatron: MegatronSplit | None = None
    takes_turns: bool = False
    """The reference is on the device only while it scores. Without sharding, so are gradients only in an update."""
    optimizer_offload: bool = False
    """Of a learner that is not distributed."""
    kv_tokens: int | None = None
    """The room for pages of K/V."""
    image_cost: float = 0
    """What an image's token takes of the budget besides 1, for a trained tower's activations."""
    sharing_cost: float = 0
    """What a prompt's token takes of the budget for each further response, before which flash attention copies it."""

    @property
    def is_distributed(self) -> bool:
        """False for one learner that holds a whole transformers model, and needs no process group."""
        return self.sharding is not None or self.megatron is not None

    def replicas(self, num_learners: int) -> list[list[int]]:
        """The ranks that work on the same episodes. Megatron numbers all ranks of one stage before the next's."""
        split = self.megatron or MegatronSplit(context=self.sequence_parallel_size)
        width, stage = split.tensor * split.context, num_learners // split.pipeline
        return [[rank for rank in range(num_learners) if rank % stage // width == at] for at in range(stage // width)]


@dataclass(frozen=True)
class _Limits:
    """The sizes past which a device gets no faster."""

    pack_tokens: int
    head_chunk_logits: int
    num_seqs: int


_LIMITS = {"cpu": _Limits(768, 2**24, 128), "cuda": _Limits(16384, 2**30, 1024)}
# Below this many tokens a pack, a GPU loses more than recomputation costs.
SMALL_PACK_TOKENS = 4096


def plan_memory(config: Config, shape: ModelShape, layout: Layout, longest_prompt: int) -> MemoryPlan:
    device, dtype = layout.device, config.model.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device.has_bfloat16 else "float32"
    sizes, limits = _Sizes(config, shape, layout, 4 if dtype == "float32" else 2), _LIMITS[device.type]
    longest = longest_prompt + config.data.max_response_length
    megatron = _plan_megatron(sizes, longest) if config.actor.uses_megatron else None
    sizes = sizes if megatron or device.type == "cpu" else _plan_turns(sizes, longest)
    sharding, usable = None if megatron else _plan_sharding(sizes), sizes.usable
    resident = sizes.resident_in_megatron(megatron) if megatron else sizes.resident(sharding)
    if resident > device.memory_bytes:
        lora = "" if config.model.uses_lora or megatron else ", or train with LoRA, such as model.lora_rank=16"
        lora += "" if config.model.uses_lora or config.model.is_pure_bfloat16 or megatron else PURE_BFLOAT16_ADVICE
        section = "megatron" if megatron else "fsdp_config"
        raise ConfigError(
            f"Weights and optimizer state take {resident / GIB:.1f} GiB a device, and each has "
            f"{device.memory_bytes / GIB:.1f}. Use more devices or actor.{section}.param_offload=true{lora}."
        )
    free = max(usable - resident - sizes.graph_memory, 0)

    is_fused = sizes.has_kernels and not (megatron and megatron.tensor > 1)
    chunk_tokens, head = sizes.head(free, is_fused)
    devices_needed = longest * sizes.activations(recompute=True) / max(free - head, 1)
    split = megatron.context if megatron else _plan_sequence_split(sizes, devices_needed)
    longest = math.ceil(longest / split)
    # With room for the longest sequence twice over, repeating prompts costs little.
    wanted = config.actor.ppo_max_token_len_per_gpu or max(limits.pack_tokens, 2 * longest)
    # Where packs are few and large, their images are counted. Elsewhere, any token may be an image's.
    weighs_tokens = sizes.has_kernels and split == 1 and not megatron and not config.actor.ppo_max_token_len_per_gpu
    is_compiled = split == 1 and not megatron

    def pack_sizes(recompute: bool) -> tuple[int, float, int]:
        """The bytes of a token, the cost of an image's, and the budget that the longest sequence takes."""
        tower = sizes.width * shape.tower_activations[recompute] * weighs_tokens
        per_token = sizes.activations(recompute, megatron, is_compiled) - tower
        return per_token, tower / per_token, longest + int(longest_prompt * tower / per_token)

    recompute = config.model.enable_gradient_checkpointing
    if recompute is None:
        per_token, _, least = pack_sizes(False)
        small = min(wanted, SMALL_PACK_TOKENS) if sizes.has_kernels else wanted // 8
        recompute = (free - head) // per_token < max(least, small)
    per_token, image_cost, least = pack_sizes(recompute)
    budget = config.actor.ppo_max_token_len_per_gpu or max(min(wanted, (free - head) // per_token), least)

    engine_resident = sizes.engine_weights
    if not layout.num_engines:
        engine_resident += resident - sizes.engine_in_training - (0 if sharding else sizes.idle_gradients)
    num_seqs, kv_tokens, generating = _plan_engine(sizes, engine_resident, longest_prompt, budget)
    peak = max(resident + head + budget * per_token, generating)
    layout_parts = sharding, split, megatron, sizes.takes_turns, sizes.offloads_moments
    costs = image_cost, weighs_tokens * sizes.gathered_key / per_token
    return MemoryPlan(dtype, budget, chunk_tokens, recompute, num_seqs, peak, *layout_parts, kv_tokens, *costs)


def _plan_engine(sizes: "_Sizes", resident: int, longest_prompt: int, budget: int) -> tuple[int, int | None, int]:
    """Rows decoded at once, the room for pages, and the peak if every response reaches the limit."""
    config, shape, most = sizes.config, sizes.shape, _LIMITS[sizes.layout.device.type].num_seqs
    if sizes.uses_servers:  # which page their K/V
        _check_server_split(sizes, resident)
        return config.rollout.max_num_seqs or most, None, resident
    sharers = min(config.rollout.n, config.rollout.val_kwargs.n) if config.data.val_files else config.rollout.n
    prompt, response = longest_prompt / sharers, config.data.max_response_length
    per_token = 2 * shape.kv_size * shape.num_layers * sizes.width
    if not sizes.has_kernels:  # K/V is dense, and grows by half at a time
        per_seq = int((prompt + 1.5 * response) * per_token) + 12 * shape.vocabulary_size
        num_seqs = config.rollout.max_num_seqs or max(min(most, (sizes.usable - resident) // per_seq), 1)
        return num_seqs, None, resident + min(num_seqs, sizes.most_rows) * per_seq
    resident += sizes.graph_memory + budget * sizes.layer(is_lean=True)  # the last is a prefill's
    kv_tokens = max((sizes.usable - resident) // per_token, longest_prompt + response)
    # Most responses end well before the limit, and the engine sends rows back if they do not.
    num_seqs = config.rollout.max_num_seqs or max(min(most, int(kv_tokens / (prompt + response / 4))), 1)
    held = min(kv_tokens, int(min(num_seqs, sizes.most_rows) * (prompt + response)))
    return num_seqs, kv_tokens, resident + held * per_token


@dataclass(frozen=True)
class _Sizes:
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
        most = config.rollout.max_num_seqs or _LIMITS[self.layout.device.type].num_seqs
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
            min(_LIMITS[device].head_chunk_logits, free // (16 if is_fused else 64)) // shape.vocabulary_size, 16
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


def _check_server_split(sizes: _Sizes, needed: int) -> None:
    size, heads, has = (
        sizes.config.rollout.tensor_model_parallel_size,
        sizes.shape.num_heads,
        sizes.layout.device.memory_bytes,
    )
    if heads % size:
        raise ConfigError(f"rollout.tensor_model_parallel_size={size} must divide the model's {heads} attention heads.")
    if needed > has:
        raise ConfigError(
            f"Generating takes {needed / GIB:.1f} GiB a device before any K/V, and each has {has / GIB:.1f}. "
            f"Raise rollout.tensor_model_parallel_size, which is {size}."
        )


def _plan_turns(sizes: _Sizes, longest: int) -> _Sizes:
    """What leaves a GPU between phases. Moving the moments in every update costs more than recomputation."""
    if sharding := _plan_sharding(sizes):
        return replace(sizes, takes_turns=sharding.param_offload or sharding.optimizer_offload)
    if sizes.resident(None) <= CROWDED_SHARE * sizes.layout.device.memory_bytes:
        return sizes
    choices = sizes.offload_choices(sizes.config.actor.fsdp_config.optimizer_offload)
    for tokens, offload in itertools.product((max(longest, SMALL_PACK_TOKENS), longest), choices):
        lean = replace(sizes, takes_turns=True, offloads_moments=offload)
        free = lean.usable - lean.resident(None) - lean.graph_memory
        if free - lean.head(max(free, 0), lean.has_kernels)[1] >= tokens * lean.activations(True, None, True):
            return lean
    return replace(sizes, takes_turns=True)


def _plan_sharding(sizes: _Sizes) -> Sharding | None:
    """The first that leaves room, from the fastest to the leanest."""
    wanted, layout = sizes.config.actor.fsdp_config, sizes.layout
    if layout.num_learners % (wanted.fsdp_size or 1):
        raise ConfigError(f"actor.fsdp_config.fsdp_size={wanted.fsdp_size} must divide {layout.num_learners} devices.")
    if layout.num_learners == 1 and not (wanted.param_offload or wanted.optimizer_offload):
        return None

    candidates = [
        Sharding(size, parameters, optimizer)
        for parameters in sizes.offload_choices(wanted.param_offload)
        for optimizer in sizes.offload_choices(wanted.optimizer_offload)
        for size in ([wanted.fsdp_size] if wanted.fsdp_size else [layout.learners_per_node, layout.num_learners])
    ]
    roomy = (c for c in candidates if sizes.resident(c) <= CROWDED_SHARE * layout.device.memory_bytes)
    return next(roomy, candidates[-1])


def _plan_megatron(sizes: _Sizes, longest: int) -> MegatronSplit:
    """The first that leaves room: without offload if it can, and then with the fewest devices in a replica."""
    wanted, shape, layout = sizes.config.actor.megatron, sizes.shape, sizes.layout

    def choices(setting: int | None, most: int = layout.num_learners) -> list[int]:
        return [setting] if setting else [size for size in range(1, most + 1) if most % size == 0]

    candidates = [
        MegatronSplit(
            tensor,
            pipeline,
            context,
            expert,
            wanted.expert_tensor_parallel_size or (tensor if expert == 1 else 1),
            tensor > 1 and (wanted.sequence_parallel or shape.num_experts > 0),
            parameters,
            optimizer,
        )
        for parameters, optimizer, context, pipeline, tensor, expert in itertools.product(
            sizes.offload_choices(wanted.param_offload),
            sizes.offload_choices(wanted.optimizer_offload),
            choices(wanted.context_parallel_size),
            choices(wanted.pipeline_model_parallel_size),
            choices(wanted.tensor_model_parallel_size, layout.learners_per_node),
            choices(wanted.expert_model_parallel_size),
        )
    ]
    candidates.sort(key=lambda c: (c.param_offload, c.optimizer_offload, c.tensor * c.pipeline * c.context))
    if not (possible := [c for c in candidates if not _megatron_misfit(c, shape, layout.num_learners)]):
        raise ConfigError(f"actor.megatron: {_megatron_misfit(candidates[0], shape, layout.num_learners)}.")

    def needed(split: MegatronSplit) -> int:
        return sizes.resident_in_megatron(split) + longest * sizes.activations(True, split) // split.context

    roomy = (c for c in possible if needed(c) <= CROWDED_SHARE * layout.device.memory_bytes)
    return next(roomy, None) or min(possible, key=needed)


def _megatron_misfit(split: MegatronSplit, shape: ModelShape, devices: int) -> str | None:
    tensor, pipeline = ("tensor_model_parallel_size", split.tensor), ("pipeline_model_parallel_size", split.pipeline)
    context, expert = ("context_parallel_size", split.context), ("expert_model_parallel_size", split.expert)
    expert_tensor = "expert_tensor_parallel_size", split.expert_tensor
    kv_heads = shape.num_heads * shape.kv_size // shape.query_size
    if split.expert > 1 and not shape.num_experts:
        return f"expert_model_parallel_size={split.expert} needs a model with experts"
    if split.layers_per_stage(shape.num_layers) * (split.pipeline - 1) >= shape.num_layers:
        return f"pipeline_model_parallel_size={split.pipeline} leaves the last stage none of {shape.num_layers} layers"
    if kv_heads % split.tensor and split.tensor % kv_heads:
        return f"tensor_model_parallel_size={split.tensor} must divide the {kv_heads} K/V heads, or be a multiple"
    for factors, total, what in (
        ([tensor, context, pipeline], devices, "devices"),
        ([expert, expert_tensor, pipeline], devices, "devices"),
        ([tensor, context], shape.num_heads, "attention heads"),
        ([tensor], shape.mlp_size, "columns of an MLP"),
        ([expert], shape.num_experts, "experts"),
        ([expert_tensor], shape.expert_size, "columns of an expert"),
    ):
        if total % math.prod(size for _, size in factors):
            return f"{' x '.join(f'{key}={size}' for key, size in factors if size > 1)} must divide the {total} {what}"
    return None


def _plan_sequence_split(sizes: _Sizes, devices_needed: float) -> int:
    wanted, heads, devices = (
        sizes.config.actor.ulysses_sequence_parallel_size,
        sizes.shape.num_heads,
        sizes.layout.num_learners,
    )
    possible = [size for size in range(1, devices + 1) if devices % size == 0 and heads % size == 0]
    if wanted is not None and wanted not in possible:
        raise ConfigError(
            f"actor.ulysses_sequence_parallel_size={wanted} must divide both the {devices} devices and the model's "
            f"{heads} attention heads. Choose from {possible}."
        )
    return wanted or next((size for size in possible if size >= devices_needed), possible[-1])
