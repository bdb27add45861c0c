"""The kernels of a fused decode step, against plain PyTorch."""

import pytest
import torch
from torch.nn.functional import silu
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

from tests.gpu.device import DEVICE, DTYPE, ON_GPU, assert_near, draw
from verl_like.config.sizes import KERNEL_SWITCH
from verl_like.models.kernels import between, paged, products
from verl_like.rollout.engines.base import Sampling
from verl_like.rollout.engines.torch.sampling import sample_alike

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def linear_of(width, depth, rank, has_bias):
    adapter = (draw(rank, depth) / depth**0.5, draw(width, rank), 0.7) if rank else ()
    return products.Linear(draw(width, depth) / depth**0.5, draw(width) if has_bias else None, *adapter)


def plain_product(inputs, linear):
    weight = linear.weight.double() + (linear.scale * linear.up.double() @ linear.down.double() if linear.scale else 0)
    return inputs.double() @ weight.T + (0 if linear.bias is None else linear.bias)


def norm_of(width):
    norm = Qwen3RMSNorm(width, eps=0.1)
    norm.weight.data = draw(width)
    return norm


@pytest.mark.parametrize(
    ("rows", "depth", "widths", "ranks"),
    [
        (3, 1100, (40,), (3,)),
        (70, 24, (72, 8, 8), (17, 0, 1)),
        *([(r, 1536, (1536, 256, 256), (k, k, k)) for r, k in ((4, 1), (32, 64), (320, 0), (1024, 64))] * ON_GPU),
    ],
)
def test_products(rows, depth, widths, ranks):
    inputs = draw(rows, depth)
    linears = [linear_of(width, depth, rank, width != 72) for width, rank in zip(widths, ranks, strict=True)]
    parts = products.side_by_side(inputs, linears)
    assert len(parts) > 1 or rows > 4
    assert_near(parts.sum(0), torch.cat([plain_product(inputs, linear) for linear in linears], 1), 0.005)
    gate, up = linears[0], linear_of(widths[0], depth, ranks[-1], True)
    assert_near(products.gated(inputs, gate, up), silu(plain_product(inputs, gate)) * plain_product(inputs, up), 0.01)


@pytest.mark.parametrize("num_parts", [0, 1, 4])
def test_adding_and_norming(num_parts):
    states, parts, norm = draw(3, 200), draw(num_parts, 3, 200, dtype=torch.float32), norm_of(200)
    expected = states + parts.sum(0)
    assert_near(between.add_and_norm(states, parts if num_parts else None, norm), norm(expected))
    assert_near(states, expected)


@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("heads", [(7, 1, 24), (4, 4, 128)])
def test_turning_and_storing(heads, has_norms):
    query_heads, kv_heads, dim = heads
    parts, rotation = draw(2, 3, (query_heads + 2 * kv_heads) * dim, dtype=torch.float32), (draw(3, dim), draw(3, dim))
    query, key, value = parts.sum(0).view(3, -1, dim).split([query_heads, kv_heads, kv_heads], 1)
    norms = (norm_of(dim), norm_of(dim)) if has_norms else ()
    query, key = apply_rotary_pos_emb(*((norms[0](query), norms[1](key)) if norms else (query, key)), *rotation)

    layers = torch.zeros(2, 2, kv_heads, paged.PAGE, dim, dtype=DTYPE, device=DEVICE)
    addresses = torch.tensor([layers[0, 0, 0, 5].data_ptr(), 0, layers.data_ptr()], device=DEVICE)
    assert_near(between.turn_and_store(parts, rotation, norms, heads, addresses, layers[0].nbytes), query)
    expected = torch.zeros_like(layers)
    expected[1, :, :, 5], expected[1, :, :, 0] = (torch.stack([key[row], value[row]]) for row in (0, 2))
    assert_near(layers, expected)


@pytest.mark.parametrize("vocabulary", [99, 151_936 if ON_GPU else 4500])
def test_the_kernel_draws_the_tokens_of_plain_pytorch(vocabulary, monkeypatch):
    logits, keys = 2 * draw(2000 if ON_GPU else 12, vocabulary), torch.randint(2**63 - 1, (2000, 2), device=DEVICE)
    logits[0, : vocabulary - 20] = -torch.inf
    token_ids, logprobs = sample_alike(logits, Sampling(1, 0.7), keys[: len(logits)])
    monkeypatch.setenv(KERNEL_SWITCH, "0")
    expected = sample_alike(logits, Sampling(1, 0.7), keys[: len(logits)])
    assert token_ids.tolist() == expected[0].tolist()
    assert_near(logprobs, expected[1], 1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [7, slice(None)])
def test_logits_that_are_not_finite_show_in_the_logprob_and_still_give_a_token(value, place):
    logits = draw(2, 300)
    logits[1, place] = value
    token_ids, logprobs = sample_alike(logits, Sampling(1), torch.ones(2, 2, dtype=torch.int64, device=DEVICE))
    assert logprobs.isfinite().tolist() == [True, False] and 0 <= token_ids[1] < 300
