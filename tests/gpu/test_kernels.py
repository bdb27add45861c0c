"""Each kernel against plain PyTorch."""

from unittest import mock

import pytest
import torch

from tests.gpu.device import DEVICE, DTYPE, ON_GPU, assert_near, draw
from verl_like.errors import RunError
from verl_like.learner import trial
from verl_like.learner.head import FusedHead
from verl_like.learner.optimizer import rounded_step
from verl_like.models import flash
from verl_like.models.attention import Layer, PackedAttention
from verl_like.models.kernels import adamw, paged
from verl_like.records import Family
from verl_like.rollout.engines.torch.pages import Tasks, pages_for

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def plain_attention(query, key, value, is_seen, scale):
    """`[tokens, heads, head_dim]`"""
    key, value = (states.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_seen.to(DEVICE), -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("has_flat_log_sums", [True, False])
@pytest.mark.parametrize("window", [None, 1, 6])
def test_shared_prompt_attention_and_its_gradient(window, has_flat_log_sums, monkeypatch):
    if not has_flat_log_sums:
        monkeypatch.setattr(flash, "_has_flat_log_sums", lambda *_: False)
    families, tokens = [Family(9, (4, 1, 150)), Family(1), Family(3, (2,))], []
    for number, family in enumerate(families):
        tokens += [(number, 0, at) for at in range(family.prefix_length)]
        for branch, length in enumerate(family.suffix_lengths, 1):
            tokens += [(number, branch, family.prefix_length + at) for at in range(length)]
    family, branch, place = (column[:, None] for column in torch.tensor(tokens).T)
    is_seen = (family == family.T) & ((branch == branch.T) | (branch.T == 0)) & (place >= place.T)
    is_seen &= place - place.T < (window or 1000)

    states, grad = [draw(len(tokens), heads, 16).requires_grad_() for heads in (14, 2, 2)], draw(len(tokens), 14, 16)
    output = PackedAttention(families)(*(s.transpose(0, 1)[None] for s in states), Layer(0, 0.3, window))
    output, expected = output[0].transpose(0, 1), plain_attention(*states, is_seen, 0.3)
    assert_near(output, expected)
    ours, theirs = (torch.autograd.grad(result, states, grad.to(result.dtype)) for result in (output, expected))
    assert_near(torch.cat(ours, 1), torch.cat(theirs, 1))


@pytest.mark.parametrize("vocabulary", [99, 151_936 if ON_GPU else 9000])
@pytest.mark.parametrize("entropy_coeff", [0, 0.5])
def test_the_fused_head(vocabulary, entropy_coeff):
    logits, weights = (4 * draw(5, vocabulary)).requires_grad_(), draw(5, dtype=torch.float32)
    labels = torch.tensor([0, vocabulary - 1, 7, 50, int(logits[4].argmax())], device=DEVICE)

    def loss(logprobs, entropies, chunk):
        return (logprobs * weights[chunk]).sum() + (entropy_coeff * entropies.sum() if entropy_coeff else 0)

    table = (logits.double() / 0.7).log_softmax(-1)
    expected = table[range(5), labels], -(table.exp() * table).sum(-1)
    (gradient,) = torch.autograd.grad(loss(*expected, slice(None)), logits)
    scores = FusedHead(torch.clone, 0.7, 3).backward(logits, labels, lambda s, c: loss(s.logprobs, s.entropies, c))
    assert_near(scores.logprobs, expected[0], 1e-4)
    assert_near(scores.entropies, expected[1], 1e-4)
    assert_near(logits.grad, gradient)


@pytest.mark.parametrize("step", [adamw.step, rounded_step])
def test_bfloat16_adamw_is_right_on_average(step):
    size, options = 20_001, {"lr": 1e-4, "betas": (0.9, 0.999), "weight_decay": 0.5}
    tensors = [torch.full((size,), x, dtype=torch.bfloat16, device=DEVICE) for x in (-1.0, 0.25, 0.5, 0.125)]
    exact = torch.nn.Parameter(tensors[0][:1].double().cpu())
    exact.grad, adam = tensors[1][:1].double().cpu(), torch.optim.AdamW([exact], **options)
    moments = {"exp_avg": tensors[2][:1].double().cpu(), "exp_avg_sq": tensors[3][:1].double().cpu()}
    adam.state[exact] = moments | {"step": torch.tensor(2000.0)}
    adam.step()
    again, other = ([tensor.clone() for tensor in tensors] for _ in range(2))
    for own, seed in ((tensors, 7), (again, 7), (other, 8)):
        step(own, 2001, seed, *options.values())
    assert all(map(torch.equal, tensors, again)) and not torch.equal(tensors[0], other[0])
    for stored, expected in zip((tensors[0], *tensors[2:]), (exact.detach(), *moments.values()), strict=True):
        low, high = stored.unique().tolist()
        assert low < float(expected) < high
        # Five standard errors, which is less than rounding to the nearest value would be off by.
        assert abs(stored.double().mean().item() - float(expected)) < 5 * stored.double().std() / size**0.5


@pytest.mark.parametrize(
    ("kv_heads", "ratio", "dim", "window", "run_pages"),
    [
        (2, 7, 128, None, 1),
        (1, 6, 24, None, 100),
        (2, 1, 8, 70, 1),
        (1, 2, 16, 3, 2),
        *([(8, 2, 128, None, 2), (2, 8, 128, None, 1), (1, 71, 64, None, 1), (4, 2, 256, 100, 1)] if ON_GPU else []),
    ],
)
def test_decode_attention(kv_heads, ratio, dim, window, run_pages):
    """Prompts and their rows' lengths. One group needs several tasks, and one row more runs than it has slots."""
    groups, memory, offset = [(130, [1, 64, 65, *[2] * 8]), (5, [400]), (64, [3])], [], 2 * kv_heads * 64 * dim

    def store(length):
        key, value = draw(length, kv_heads, dim), draw(length, kv_heads, dim)
        pages = [torch.full((2 * offset,), torch.nan, dtype=DTYPE, device=DEVICE) for _ in range(pages_for(length))]
        memory.extend(pages)
        addresses = [pages[at // 64].data_ptr() + at % 64 * dim * DTYPE.itemsize for at in range(length)]
        paged.write(key, value, torch.tensor(addresses, device=DEVICE), offset * DTYPE.itemsize)
        return [page.data_ptr() for page in pages], key, value

    tasks, rows, width = Tasks(8, run_pages), [], paged.rows_per_task(ratio)
    for length, own_lengths in groups:
        (pages, *prompt), places = store(length), range(len(rows), len(rows) + len(own_lengths))
        _, slot = tasks.add([places[at : at + width] for at in range(0, len(places), width)], pages, range(length), 0)
        for place, own_length in zip(places, own_lengths, strict=True):
            pages, *own = store(own_length)
            # As in the middle of a burst, the task reaches past the newest token.
            _, used = tasks.add([range(place, place + 1)], pages, range(length, length + own_length + 9), slot)
            rows.append((length + own_length - 1, used, *map(torch.cat, zip(prompt, own, strict=True))))

    queries = draw(len(rows) + 1, kv_heads * ratio, dim)
    indices, slots_used = torch.tensor([row[:2] for row in rows] + [(0, 0)], device=DEVICE).T.contiguous()
    table = torch.tensor([*tasks.table, (0,) * 6], dtype=torch.int32, device=DEVICE)
    *outputs, padding = paged.attend(
        *(queries, table, torch.tensor(tasks.pages, device=DEVICE), indices.int(), slots_used),
        **{"kv_heads": kv_heads, "num_slots": 8, "layer_offset": offset * DTYPE.itemsize},
        **{"scale": 0.2, "window": window},
    )
    assert not padding.any() and all(page[:offset].isnan().all() for page in memory)
    for query, output, (index, _, key, value) in zip(queries, outputs, rows, strict=False):
        is_seen = torch.arange(index + 1) > index - (window or 1000)
        assert_near(output, plain_attention(query[None], key, value, is_seen[None], 0.2)[0])


def test_a_wrong_gradient_stops_the_run_at_its_start(monkeypatch):
    trial.try_kernels.__wrapped__(DEVICE, DTYPE)
    backward = flash._attend_backward
    monkeypatch.setattr(flash, "_attend_backward", lambda *inputs: [grad.flip(0) for grad in backward(*inputs)])
    with pytest.raises(RunError, match=r"flash attention did not give.*VERL_LIKE_KERNELS=0"):
        trial.try_kernels.__wrapped__(DEVICE, DTYPE)


def test_a_kernel_that_cannot_run_names_the_way_out(monkeypatch):
    monkeypatch.setattr(flash, "_attend", mock.Mock(side_effect=RuntimeError("no C compiler")))
    with pytest.raises(RunError, match=r"(?s)flash attention failed.*no C compiler.*VERL_LIKE_KERNELS=0"):
        trial.try_kernels.__wrapped__(DEVICE, DTYPE)
