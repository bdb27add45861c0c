"""Logits -> tokens, with noise that depends only on a request's seed and the token's position."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from verl_like.models.kernels import uses_kernels
from verl_like.rollout.engines.base import Request, Sampling

BLOCK = 128
# The nucleus nearly always lies among this many tokens, and finding them is far cheaper than a full sort.
NUCLEUS_CANDIDATES = 512


def sample(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> list[tuple[int, float]]:
    """A token and its log-prob for each row of `[requests, vocabulary]`."""
    rows_by_sampling: dict[Sampling, list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        rows_by_sampling[request.sampling].append(row)
    choices: dict[int, tuple[int, float]] = {}
    for sampling, rows in rows_by_sampling.items():
        keys = torch.tensor([(requests[row].seed, positions[row]) for row in rows], device=logits.device)
        token_ids, logprobs = sample_alike(logits if len(rows) == len(requests) else logits[rows], sampling, keys)
        choices.update(zip(rows, zip(token_ids.tolist(), logprobs.tolist(), strict=True), strict=True))
    return [choices[row] for row in range(len(requests))]


def sample_alike(logits: Tensor, sampling: Sampling, keys: Tensor) -> tuple[Tensor, Tensor]:
    """`keys` has a seed and a position for each row. On a GPU, nothing here waits for a value."""
    is_whole = sampling.temperature > 0 and sampling.top_k is None and sampling.top_p == 1
    if is_whole and uses_kernels(logits.device, logits.dtype):
        from verl_like.models.kernels.draw import draw

        return draw(logits, sampling.temperature, keys, BLOCK)
    if sampling.temperature not in (0, 1):
        logits = logits.float() / sampling.temperature
    probs = logits.softmax(-1, dtype=torch.float32)
    token_ids = logits.argmax(-1) if sampling.temperature == 0 else _draw(_truncate(probs, sampling), keys)
    return token_ids, probs.gather(-1, token_ids[:, None])[:, 0].log()


def _truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Applies top-k, then top-p to what is left. Tokens that tie with the last one kept are kept too."""
    if sampling.top_k is None and sampling.top_p == 1:
        return probs
    vocabulary = probs.shape[-1]
    top = (
        probs.topk(min(sampling.top_k or NUCLEUS_CANDIDATES, vocabulary)).values
        if sampling.top_k or probs.is_cpu
        else None
    )
    mass = sampling.top_p * (top if top is not None and sampling.top_k else probs).sum(-1, keepdim=True)
    if top is None or (sampling.top_k is None and (top.sum(-1, keepdim=True) < mass).any()):
        top = probs.sort(descending=True).values
    last_kept = (top.cumsum(-1) < mass).sum(-1, keepdim=True).clamp(max=top.shape[-1] - 1)
    return probs * (probs >= top.gather(-1, last_kept))


def _draw(weights: Tensor, keys: Tensor) -> Tensor:
    """An exponential race among blocks of tokens, then among the winning block's tokens.

    A race over the whole vocabulary would need a random number for each token. Inverting the cumulative sum needs
    just one, but then rounding in the logits moves every boundary, and the batch would often change the choice.
    """
    if padding := -weights.shape[-1] % BLOCK:
        weights = torch.nn.functional.pad(weights, (0, padding))
    blocks = weights.unflatten(-1, (-1, BLOCK))
    token_noise, block_noise = _exponential_noise(keys, BLOCK + blocks.shape[1]).tensor_split([BLOCK], dim=-1)
    block = (blocks.sum(-1) / block_noise).argmax(-1)
    within = (blocks[torch.arange(len(blocks), device=block.device), block] / token_noise).argmax(-1)
    return block * BLOCK + within


def _exponential_noise(keys: Tensor, count: int) -> Tensor:
    """`count` numbers for each (seed, position) row of `keys`."""
    streams = _mix(_mix(keys[:, 0]) + keys[:, 1])
    bits = _mix(streams[:, None] + torch.arange(1, count + 1, device=keys.device) * _signed(0x9E3779B97F4A7C15))
    return -((_shift_right(bits, 12).double() + 0.5) / 2**52).log()


def _mix(bits: Tensor) -> Tensor:
    """The SplitMix64 finaliser."""
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    return (bits >> places) & ((1 << (64 - places)) - 1)


def _signed(constant: int) -> int:
    return constant - (1 << 64)
