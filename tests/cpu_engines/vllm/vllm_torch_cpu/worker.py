"""Plain-torch stand-ins for the C++ ops of vLLM's CPU runner (decoder-only, no speculation)."""

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401

torch.ops._C.init_cpu_memory_env = lambda nodes: None


def op(fn):
    setattr(_cpu_ops, fn.__name__, fn)


def spans(slots, starts):
    """Yield (batch row, request slot, first token, end token)."""
    starts = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, starts[row], starts[row + 1]


@op
def gather_block_table_cpu(table, out, slots, counts, _rows):
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@op
def compute_slot_mapping_cpu(table, out, slots, starts, pos, size, enabled, pad):
    out.fill_(pad)
    if enabled:
        for _, slot, a, b in spans(slots, starts):
            out[a:b] = table[slot, pos[a:b] // size] * size + pos[a:b] % size


@op
def prepare_prefill_inputs_cpu(ids, following, slots, starts, tokens, prompt_len, done):
    for _, slot, a, b in spans(slots, starts):
        at = int(done[slot])
        if at < prompt_len[slot]:
            ids[a:b] = tokens[slot, at : at + b - a]
            if at + b - a < prompt_len[slot]:
                following.view(-1)[slot] = tokens[slot, at + b - a]


@op
def prepare_pos_seq_lens_cpu(slots, starts, done, pos, lens):
    lens.zero_()
    for row, slot, a, b in spans(slots, starts):
        pos[a:b] = torch.arange(b - a) + done[slot]
        lens[row] = done[slot] + b - a


@op
def prepare_mrope_positions_cpu(pos, prompt_pos, delta, slots, starts, prompt_len, done):
    dims = pos.shape[0]
    for _, slot, a, b in spans(slots, starts):
        at = int(done[slot])
        if at < prompt_len[slot]:
            pos[:, a:b] = prompt_pos[slot * dims : (slot + 1) * dims, at : at + b - a]
        else:
            pos[:, a:b] = torch.arange(at, at + b - a) + delta[slot]


@op
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lens, prompt_len, *_):
    for row, slot, _a, b in spans(slots, starts):
        if lens[row] > prompt_len[slot]:
            ids[b - 1] = last.view(-1)[slot]
    return starts[1 : len(slots) + 1].long() - 1


@op
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, done, tokens):
    out = torch.zeros(count, dtype=torch.int64)
    for _, slot, a, b in spans(slots, starts):
        out[a:b] = tokens[slot, done[slot] + 1 : done[slot] + 1 + b - a]
    return out


@op
def post_update_cpu(slots, done, last, bins, sampled, n_sampled, n_rejected, starts, tokens, total):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : n_sampled[row]].tolist():
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if bins is not None:
                bins[slot, token] += 1
        done[slot] += (0 if starts is None else starts[row + 1] - starts[row]) - n_rejected[row]


@op
def gumbel_sample_cpu(logits, slots, temperature, seeds, pos, scale, *_):
    out = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if t := float(temperature[slot]):
            rng = torch.Generator().manual_seed(hash((int(seeds[slot]), int(pos[row]))))
            probs = (logits[row].float() / (t if scale else 1)).softmax(-1)
            out[row] = torch.multinomial(probs, 1, generator=rng)
    return out


@op
def apply_logit_bias_cpu(logits, slots, pos, n_ok, ok, n_bias, bias_ids, bias, min_len, n_stop, _r, stop, _c):
    for row, slot in enumerate(slots.tolist()):
        if n_ok[slot]:
            keep = ok[slot, : n_ok[slot]].long()
            values = logits[row, keep]
            logits[row] = -torch.inf
            logits[row, keep] = values
        logits[row, bias_ids[slot, : n_bias[slot]].long()] += bias[slot, : n_bias[slot]]
        if pos[row] + 1 < min_len[slot]:
            logits[row, stop[slot, : n_stop[slot]].long()] = -torch.inf


@op
def cpu_attn_get_scheduler_metadata(**_):
    return None


@op
def cpu_attn_reshape_and_cache(key, value, keys, values, where, *_, **__):
    live = (where >= 0).nonzero().flatten()
    block, offset = where[live] // keys.shape[2], where[live] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[live], value[live]


@op
def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    sliding_window,
    block_table,
    softcap,
    alibi_slopes,
    s_aux,
    **_,
):
    assert causal and sliding_window == -1 and not softcap and alibi_slopes is None and s_aux is None
    for row, length, a, b in spans(seq_lens, query_start_loc):
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        k, v = (c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for c in (key_cache, value_cache))
        mask = torch.ones(b - a, length, dtype=torch.bool).tril(length - (b - a))
        out = torch.nn.functional.scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        output[a:b] = out[0].transpose(0, 1)


# Plain attention takes heads of any size, so the tests' tiny models can be served.
cpu_attn.CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [])
