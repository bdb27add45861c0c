"""Chooses what the user left unset, from the model's shape, the data and the device."""

from dataclasses import dataclass
from typing import Literal

from verl_like.config.schema import Config
from verl_like.errors import ConfigError

GIB = 2**30
USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Device:
    type: Literal["cpu", "cuda"]
    name: str
    memory_bytes: int
    has_bfloat16: bool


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


@dataclass(frozen=True)
class MemoryPlan:
    dtype: Literal["float32", "bfloat16"]
    token_budget: int
    head_chunk_tokens: int
    recompute: bool
    max_num_seqs: int
    peak_bytes: int


@dataclass(frozen=True)
class _Limits:
    """The sizes past which a device gets no faster."""

    pack_tokens: int
    head_chunk_logits: int
    num_seqs: int


_LIMITS = {"cpu": _Limits(768, 2**24, 128), "cuda": _Limits(16384, 2**28, 1024)}


def plan_memory(config: Config, shape: ModelShape, device: Device, longest_prompt: int) -> MemoryPlan:
    dtype = config.model.dtype
    if dtype == "auto":
        dtype = "bfloat16" if device.has_bfloat16 else "float32"
    width, limits = 4 if dtype == "float32" else 2, _LIMITS[device.type]
    is_cpu = device.type == "cpu"
    resident = _resident_bytes(config, shape, width)
    if resident > device.memory_bytes:
        fix = "Use a smaller model." if config.model.uses_lora else "Train with LoRA, such as model.lora_rank=16."
        raise ConfigError(
            f"Weights and optimizer state take {resident / GIB:.1f} GiB, and the device has "
            f"{device.memory_bytes / GIB:.1f}. {fix}"
        )
    free = max(int(device.memory_bytes * USABLE_SHARE) - resident, 0)
    longest = longest_prompt + config.data.max_response_length

    chunk_tokens = max(min(limits.head_chunk_logits, free // 64) // shape.vocabulary_size, 16)
    head = (width if is_cpu else 16) * chunk_tokens * shape.vocabulary_size
    # With room for the longest sequence twice over, repeating prompts costs little.
    wanted = config.actor.ppo_max_token_len_per_gpu or max(limits.pack_tokens, 2 * longest)
    recompute = config.model.enable_gradient_checkpointing
    if recompute is None:
        recompute = (free - head) // _activation_bytes(shape, width, is_cpu, False) < max(longest, wanted // 8)
    per_token = _activation_bytes(shape, width, is_cpu, recompute)
    budget = config.actor.ppo_max_token_len_per_gpu or max(min(wanted, (free - head) // per_token), longest)

    # K/V is sized for responses that all reach the limit, and grows by half at a time.
    kv_tokens = longest_prompt / config.rollout.n + 1.5 * config.data.max_response_length
    per_seq = int(kv_tokens * 2 * shape.kv_size * shape.num_layers * width) + 12 * shape.vocabulary_size
    num_seqs = config.rollout.max_num_seqs or max(min(limits.num_seqs, free // per_seq), 1)
    generating = min(num_seqs, config.data.train_batch_size * config.rollout.n) * per_seq
    peak = resident + max(head + budget * per_token, generating)
    return MemoryPlan(dtype, budget, chunk_tokens, recompute, num_seqs, peak)


def _resident_bytes(config: Config, shape: ModelShape, width: int) -> int:
    """Weights in the compute type, and in float32 the masters, gradients and Adam's two moments."""
    copies = 2 if config.needs_reference and not config.model.uses_lora else 1
    return copies * shape.num_parameters * width + shape.num_trainable * (12 if width == 4 else 16)


def _activation_bytes(shape: ModelShape, width: int, is_cpu: bool, recompute: bool) -> int:
    """What the backward pass keeps for one token."""
    layer = width * (4 * shape.hidden_size + 2 * shape.query_size + 2 * shape.kv_size + 3 * shape.mlp_size)
    if not is_cpu:  # with transformers' own norms and MLPs, and the prompt's K/V beside each response
        layer += 8 * shape.hidden_size + width * (shape.query_size + 2 * shape.kv_size + shape.mlp_size)
    kept = width * shape.hidden_size if recompute else layer
    return shape.num_layers * kept + 2 * layer
