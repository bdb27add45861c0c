"""PyTorch's variable-length flash operators have no CPU kernels. These are plain ones, with the same demands."""

import itertools

import torch


def sequences(query, key, value, query_bounds, key_bounds, max_q, max_k, is_causal, scale, left, right):
    """Each one's rows, its keys and values for every query head, and its masked scores."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and query.shape[-1] % 8 == 0
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert max_q >= query_bounds.diff().max() and max_k >= key_bounds.diff().max()
    assert all(states.stride(-1) == 1 for states in (query, key, value)) and right in (None, 0)
    ratio = query.shape[1] // key.shape[1]
    for rows, columns in zip(*(itertools.pairwise(b.tolist()) for b in (query_bounds, key_bounds)), strict=True):
        rows, columns = slice(*rows), slice(*columns)
        keys, values = (states[columns].float().repeat_interleave(ratio, 1) for states in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * scale
        behind = torch.arange(len(keys))[-scores.shape[1] :, None] - torch.arange(len(keys))
        if is_causal:
            scores = scores.masked_fill((behind < 0) | (behind > (len(keys) if left is None else left)), -torch.inf)
        yield rows, columns, keys, values, scores


def forward(
    query, key, value, *layout, scale=None, window_size_left=None, window_size_right=None
):  # fmt: skip
    *layout, dropout, is_causal, _ = layout
    assert dropout == 0
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    options = is_causal, scale or query.shape[-1] ** -0.5, window_size_left, window_size_right
    for rows, _, _, values, scores in sequences(query, key, value, *layout, *options):
        output[rows], log_sums[:, rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)
    return output, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def backward(
    grad, query, key, value, output, log_sums, *layout, scale=None, window_size_left=None, window_size_right=None
):
    *layout, _, is_causal, _, _ = layout
    scale, grads = scale or query.shape[-1] ** -0.5, [torch.empty_like(states) for states in (query, key, value)]
    options = is_causal, scale, window_size_left, window_size_right
    for rows, columns, keys, values, scores in sequences(query, key, value, *layout, *options):
        probs, own = (scores - log_sums[:, rows, None]).exp(), grad[rows].float()
        by_score = probs * (torch.einsum("qhd,khd->hqk", own, values) - (own * output[rows]).sum(-1).T[..., None])
        grads[0][rows] = torch.einsum("hqk,khd->qhd", by_score, keys) * scale
        for total, weights, of in ((grads[1], by_score * scale, query[rows].float()), (grads[2], probs, own)):
            total[columns] = torch.einsum("hqk,qhd->khd", weights, of).unflatten(1, (key.shape[1], -1)).sum(2)
    return tuple(grads)


library = torch.library.Library("aten", "IMPL")
library.impl("_flash_attention_forward", forward, "CPU")
library.impl("_flash_attention_backward", backward, "CPU")
