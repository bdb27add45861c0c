"""Chooses how the model and its sequences are split over devices, and refuses splits that cannot work."""

import itertools
import math

from verl_like.config.plan import GIB, MegatronSplit, ModelShape, Sharding
from verl_like.config.sizes import CROWDED_SHARE, Sizes
from verl_like.errors import ConfigError


def check_server_split(sizes: Sizes, needed: int) -> None:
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


def plan_sharding(sizes: Sizes) -> Sharding | None:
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


def plan_megatron(sizes: Sizes, longest: int) -> MegatronSplit:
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


def plan_sequence_split(sizes: Sizes, devices_needed: float) -> int:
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
