"""Attention over a part of the keys, and the merging of parts. Neither carries a gradient."""

import torch
from torch import Tensor

Part = tuple[Tensor, Tensor]
"""The output `[batch, heads, queries, head_dim]`, and the log of each query's softmax denominator."""


def attend_part(query: Tensor, key: Tensor, value: Tensor, scale: float | None, *, mask: Tensor) -> Part:
    if query.device.type == "cpu":
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, attn_mask=mask, scale=scale
        )
    return attend_part_by_products(query, key, value, scale, mask=mask)


def attend_part_by_products(query: Tensor, key: Tensor, value: Tensor, scale: float | None, *, mask: Tensor) -> Part:
    scores = (query.float() * (scale or query.shape[-1] ** -0.5)) @ key.float().mT + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def merge_parts(first: Part, second: Part) -> Tensor:
    second_share = (second[1] - first[1]).sigmoid_()[..., None]
    return first[0].float().lerp(second[0].float(), second_share).to(first[0].dtype)
