"""The engine on the GPU path. On a CPU, each step runs on the same buffers, but is not captured."""

import dataclasses

import peft
import pytest
import torch

from tests.gpu.device import DEVICE, DTYPE, DTYPE_NAME, IN_BFLOAT16, ON_GPU
from tests.replay import Replay
from tests.test_cpu_packed import ADAPTERS
from tests.test_engine import STOPS, generate, load, make_requests, tokens_of, true_logprobs
from tests.test_images import IMAGE_TOKEN, image_groups
from tests.tiny_vision import write_rows
from verl_like.config.sizes import KERNEL_SWITCH
from verl_like.errors import RunError
from verl_like.models.kernels import paged
from verl_like.models.kernels.chip import Chip
from verl_like.models.language_model import LanguageModel
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.torch import paged_decoder, pages
from verl_like.rollout.engines.torch.engine import TorchEngine
from verl_like.rollout.engines.torch.paged_engine import PagedEngine

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow
# One layer and one K/V head, since the interpreter runs a program at a time.
SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1}


def load_adapted(path, adapter):
    module = load(path)
    if adapter:
        torch.manual_seed(0)
        peft.get_peft_model(module, peft.LoraConfig(r=2, init_lora_weights=False, **adapter))
    return module


def make_engine(path, max_num_seqs=64, kv_tokens=None, adapter=None):
    module = load_adapted(path, adapter).to(DEVICE)
    for weight in module.parameters():
        weight.data = weight.data.to(DTYPE)
    model = LanguageModel(module, DTYPE, 200)
    return PagedEngine(model, max_num_seqs, 24, kv_tokens), model


def assert_same_logprobs(logprobs, expected):
    gaps = (torch.tensor(logprobs) - torch.tensor(expected)).abs()
    assert gaps.mean() < 0.1 if IN_BFLOAT16 else gaps.max() < 1e-4


def assert_true_logprobs(path, requests, generations, adapter=None):
    stock, pairs = load_adapted(path, adapter), list(zip(requests, generations, strict=True))
    expected = [value for request, g in pairs for value in true_logprobs(stock, request, g.token_ids)]
    assert_same_logprobs([value for _, generation in pairs for value in generation.logprobs], expected)


@pytest.mark.parametrize("family", [pytest.param(f, marks=slow) for f in ("qwen3_moe", "gemma3_text", "granite")])
def test_each_kind_of_model(tiny_model, family, uncompiled):
    requests = make_requests(Sampling(10, temperature=1.5), 2, 2)
    assert_true_logprobs(tiny_model(family), requests, generate(make_engine(tiny_model(family))[0], requests))


@pytest.mark.parametrize(
    ("settings", "adapter", "fuses"),
    [
        ({"family": "qwen2"}, ADAPTERS["uneven"], True),
        pytest.param({"attention_bias": True, "mlp_bias": True}, ADAPTERS["all"], True, marks=slow),
        pytest.param({"family": "mistral"}, None, True, marks=slow),
        pytest.param({"hidden_act": "gelu"}, None, False, marks=slow),
        pytest.param({}, {"target_modules": ["k_proj"], "use_dora": True}, False, marks=slow),
        pytest.param({}, {"target_modules": ["k_proj"], "rank_pattern": {"k_proj": 65}}, False, marks=slow),
    ],
)
def test_layers_are_fused_only_where_that_is_right(tiny_model, settings, adapter, fuses, uncompiled):
    path, requests = tiny_model(**settings), make_requests(Sampling(6), 1, 2)
    engine, _ = make_engine(path, adapter=adapter)
    assert (engine._paged.max_fused_rows > 0) == fuses
    assert_true_logprobs(path, requests, generate(engine, requests), adapter)


@slow
@pytest.mark.skipif(not ON_GPU, reason="too slow to interpret")
@pytest.mark.parametrize("adapter", [None, ADAPTERS["all"]])
def test_wide_layers_and_many_rows_give_the_same_whether_kernels_overlap_or_not(
    tiny_model, adapter, uncompiled, monkeypatch
):
    path = tiny_model("qwen3", hidden_size=1024, intermediate_size=2048, head_dim=128, initializer_range=0.03)
    requests = make_requests(Sampling(100, stop_token_ids=frozenset([7, 8, 9])), 2, 65)
    overlapped = generate(make_engine(path, 256, adapter=adapter)[0], requests)
    assert_true_logprobs(path, requests, overlapped, adapter)
    monkeypatch.setattr(Chip, "launch", {"OVERLAPS": False})
    in_turn = generate(make_engine(path, 256, adapter=adapter)[0], requests)
    assert [generation.logprobs for generation in in_turn] == [generation.logprobs for generation in overlapped]


def test_rows_come_and_go_in_one_compiled_graph(tiny_model, graphs, monkeypatch):
    monkeypatch.setattr(paged_decoder, "MAX_ROWS", 2)  # so the last rows change to the fused layers
    path, requests = tiny_model("qwen3", **SMALL), make_requests(Sampling(20, 1.5, 0.95, None, STOPS), 3, 2)
    requests[1] = dataclasses.replace(requests[1], sampling=Sampling(3, top_k=20))
    engine, _ = make_engine(path, max_num_seqs=5)
    generations = generate(engine, requests[::2] + requests[1::2])
    generations = [generations[at] for at in (0, 3, 1, 4, 2, 5)]
    assert_true_logprobs(path, requests, generations)
    assert len({len(generation.token_ids) for generation in generations}) > 2
    assert graphs() <= 2  # PyTorch tells the trial's `no_grad` from `inference_mode`
    assert engine._paged.pool.num_used == 0
    if not IN_BFLOAT16:  # where rounding would decide some choices
        monkeypatch.setenv(KERNEL_SWITCH, "0")
        plain = TorchEngine(LanguageModel(load(path), torch.float32, 200), 64, 100)
        assert tokens_of(generate(plain, requests)) == tokens_of(generations)


@slow
def test_pages_follow_lengths_and_rows_wait_when_they_run_out(tiny_model, uncompiled, monkeypatch):
    monkeypatch.setattr(pages, "MAX_SLAB_PAGES", 2)
    path, requests = tiny_model(**SMALL), make_requests(Sampling(140), 1, 2)
    (engine, _), held = make_engine(path, kv_tokens=5 * 64), []
    burst = engine._paged.burst
    engine._paged.burst = lambda jobs: (burst(jobs), held.append((len(jobs), engine._paged.pool.num_used)))[0]
    assert_true_logprobs(path, requests, generate(engine, requests))
    # A page for the prompt and one for each row, then two each, and then no room for both.
    assert held[0] == (2, 3) and (2, 5) in held and held[-1][0] == 1
    assert max(used for _, used in held) == 5


def test_graphs_outlive_their_pages_and_see_new_weights(tiny_model, uncompiled):
    engine, requests = make_engine(tiny_model(**SMALL))[0], make_requests(Sampling(6), 1, 2)
    generate(engine, requests)

    async def change():
        await engine.load_weights(load(tiny_model(seed=1, **SMALL)).named_parameters(), version=1)
        assert not engine._paged.pool._slabs

    generate(engine, [], change)
    assert_true_logprobs(tiny_model(seed=1, **SMALL), requests, generate(engine, requests))


@pytest.mark.parametrize(
    ("family", "fused_rows"),
    [("qwen2_5_vl", 128), *(pytest.param(*case, marks=slow) for case in [("qwen2_5_vl", 0), ("qwen3_vl", 128)])],
)
def test_images(tiny_model, tmp_path, family, fused_rows, uncompiled, monkeypatch):
    monkeypatch.setattr(paged_decoder, "MAX_ROWS", fused_rows)
    groups = image_groups(tiny_model(family), write_rows(tmp_path / "rows.parquet"))
    replay = Replay(tiny_model(family), groups=groups, dtype=DTYPE_NAME, device=DEVICE)
    sampling = Sampling(4, stop_token_ids=frozenset([IMAGE_TOKEN, IMAGE_TOKEN + 1]))
    requests = [Request(tuple(row), sampling, 1, row.images) for row, _, _ in groups]
    generations = generate(PagedEngine(replay.learner.model, 8, 1000, None), requests)
    replay.oracle.rows = [(group[0], g.token_ids) for group, g in zip(groups, generations, strict=True)]
    with torch.no_grad():
        table = replay.oracle.forward(replay.oracle.model, range(len(requests)))[0].tolist()
    expected = [value for row, g in zip(table, generations, strict=True) for value in row[: len(g.logprobs)]]
    assert_same_logprobs([value for generation in generations for value in generation.logprobs], expected)


def test_a_wrong_decode_kernel_stops_the_run_at_its_start(tiny_model, uncompiled, monkeypatch):
    monkeypatch.setattr(paged, "attend", lambda queries, *_, **__: queries.clone())
    with pytest.raises(RunError, match="the decode kernel did not give"):
        make_engine(tiny_model())


@slow
def test_the_trial_also_covers_the_layers_of_many_rows(tiny_model, uncompiled, monkeypatch):
    write = paged.write
    monkeypatch.setattr(
        paged, "write", lambda keys, values, *at: write(keys, -values if len(keys) == 4 else values, *at)
    )
    with pytest.raises(RunError, match="the decoding of many rows did not give"):
        make_engine(tiny_model(), max_num_seqs=256)
