"""Chooses what the user left unset, from the model's shape, the data and the devices."""

import itertools
import math
from dataclasses import replace

from verl_like.config.parallelism import check_server_split, plan_megatron, plan_sequence_split, plan_sharding
from verl_like.config.plan import GIB, Layout, MemoryPlan, ModelShape
from verl_like.config.schema import Config
from verl_like.config.sizes import CROWDED_SHARE, LIMITS, Sizes
from verl_like.errors import ConfigError

PURE_BFLOAT16_ADVICE = ", or with model.master_dtype=bfloat16"
# Below this many tokens a pack, a GPU loses more than recomputation costs.
SMALL_PACK_TOKENS = 4096


def plan_memory(config: Config, shape: ModelShape, layout: Layout, longest_prompt: int) -> MemoryPlan:
    device, dtype = layout.device, config.model.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device.has_bfloat16 else "float32"
    sizes, limits = Sizes(config, shape, layout, 4 if dtype == "float32" else 2), LIMITS[device.type]
    longest = longest_prompt + config.data.max_response_length
    megatron = plan_megatron(sizes, longest) if config.actor.uses_megatron else None
    sizes = sizes if megatron or device.type == "cpu" else _plan_turns(sizes, longest)
    sharding, usable = None if megatron else plan_sharding(sizes), sizes.usable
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
    split = megatron.context if megatron else plan_sequence_split(sizes, devices_needed)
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


def _plan_engine(sizes: Sizes, resident: int, longest_prompt: int, budget: int) -> tuple[int, int | None, int]:
    """Rows decoded at once, the room for pages, and the peak if every response reaches the limit."""
    config, shape, most = sizes.config, sizes.shape, LIMITS[sizes.layout.device.type].num_seqs
    if sizes.uses_servers:  # which page their K/V
        check_server_split(sizes, resident)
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


def _plan_turns(sizes: Sizes, longest: int) -> Sizes:
    """What leaves a GPU between phases. Moving the moments in every update costs more than recomputation."""
    if sharding := plan_sharding(sizes):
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
