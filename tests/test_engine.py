import asyncio
import random
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from tests.tiny import EOS, FAMILIES, UNSHARED_FAMILIES, VOCABULARY
from verl_like.errors import RunError
from verl_like.models.language_model import LanguageModel
from verl_like.models.partial_attention import attend_part, attend_part_by_products
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.torch.engine import TorchEngine
from verl_like.rollout.engines.torch.kv_store import visibility_mask
from verl_like.rollout.engines.torch.sampling import sample

# Many stop tokens make rows end at different times.
STOPS = frozenset(range(6))


def load(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def make_engine(path, max_num_seqs=64):
    model = LanguageModel(load(path), torch.float32, max_length=100)
    return TorchEngine(model, max_num_seqs, prefill_tokens=24), model


def make_requests(sampling, num_prompts=5, n=3):
    rng = random.Random(0)
    prompts = [tuple(rng.randrange(len(VOCABULARY)) for _ in range(rng.randint(1, 20))) for _ in range(num_prompts)]
    return [Request(prompt, sampling, rng.getrandbits(63)) for prompt in prompts for _ in range(n)]


def generate(engine, requests, meanwhile=None):
    async def run():
        await engine.wake()
        generations = asyncio.gather(*map(engine.generate, requests))
        if meanwhile:
            for _ in range(5):
                await asyncio.sleep(0)
            await meanwhile()
        return await generations

    return asyncio.run(run())


def tokens_of(generations):
    return [generation.token_ids for generation in generations]


@torch.no_grad()
def true_logprobs(model, request, token_ids):
    logits = model(torch.tensor([[*request.token_ids, *token_ids]])).logits[0, len(request.token_ids) - 1 : -1]
    return (logits / request.sampling.temperature).log_softmax(-1)[range(len(token_ids)), token_ids].tolist()


@pytest.mark.parametrize("family", [*FAMILIES, *UNSHARED_FAMILIES])
def test_greedy_output_equals_transformers(tiny_model, family):
    requests, stock = (
        make_requests(Sampling(40, temperature=0, stop_token_ids=frozenset([EOS])), n=1),
        load(tiny_model(family)),
    )
    expected = [
        stock.generate(torch.tensor([r.token_ids]), do_sample=False, max_new_tokens=40)[0, len(r.token_ids) :].tolist()
        for r in requests
    ]
    assert tokens_of(generate(make_engine(tiny_model(family))[0], requests)) == expected


@pytest.mark.parametrize("family", [*FAMILIES, *UNSHARED_FAMILIES])
def test_logprobs_are_tempered_and_untruncated_while_rows_come_and_go(tiny_model, family):
    requests = make_requests(Sampling(40, temperature=1.5, top_p=0.95, top_k=80, stop_token_ids=STOPS))
    generations, stock = (
        generate(make_engine(tiny_model(family), max_num_seqs=7)[0], requests),
        load(tiny_model(family)),
    )
    assert len({len(generation.token_ids) for generation in generations}) > 3
    for request, generation in zip(requests, generations, strict=True):
        *body, last = generation.token_ids
        assert not STOPS.intersection(body)
        assert generation.finish_reason == ("stop" if last in STOPS else "length")
        assert last in STOPS or len(body) == 39
        assert generation.logprobs == pytest.approx(true_logprobs(stock, request, generation.token_ids), abs=1e-4)


def assert_follows(counts, probs):
    """A chi-squared test, with the rare outcomes pooled."""
    total = sum(counts.values())
    assert all(probs[outcome] > 0 for outcome in counts)
    common = (probs * total >= 8).nonzero()[:, 0].tolist()
    observed, expected = [counts[outcome] for outcome in common], [total * float(probs[i]) for i in common]
    if total - sum(expected) > 1:
        observed, expected = [*observed, total - sum(observed)], [*expected, total - sum(expected)]
    assert len(observed) > 5
    assert stats.chisquare(observed, expected, sum_check=False).pvalue > 1e-3


def test_pairs_of_tokens_follow_the_models_distribution(tiny_model):
    prompt, size, stock = (7, 8, 9), len(VOCABULARY), load(tiny_model())
    requests = [Request(prompt, Sampling(2, temperature=0.6), seed) for seed in range(12_000)]
    generations = generate(make_engine(tiny_model(), max_num_seqs=4000)[0], requests)
    with torch.no_grad():
        probs = (stock(torch.tensor([[*prompt, first] for first in range(size)])).logits / 0.6).softmax(-1)
    joint = probs[0, -2, :, None] * probs[:, -1]
    assert_follows(Counter(first * size + second for first, second in tokens_of(generations)), joint.flatten())


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (20, 1), (None, 0.5), (None, 0.99), (50, 0.8)])
def test_truncated_sampling_over_many_blocks_follows_transformers(top_k, top_p):
    logits = torch.randn(1, 1500, generator=torch.Generator().manual_seed(0)) * 1.5
    requests = [Request((), Sampling(1, top_p=top_p, top_k=top_k), seed=5)] * 8000
    counts = Counter(token for token, _ in sample(logits.expand(8000, -1), requests, range(8000)))
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1500)(None, logits))
    assert_follows(counts, kept[0].softmax(-1))


def test_batching_does_not_change_what_is_sampled(tiny_model):
    requests = make_requests(Sampling(40, stop_token_ids=STOPS))
    together = tokens_of(generate(make_engine(tiny_model())[0], requests))
    assert tokens_of(generate(make_engine(tiny_model(), max_num_seqs=1)[0], requests)) == together
    assert tokens_of(generate(make_engine(tiny_model(), max_num_seqs=4)[0], requests[::-1])) == together[::-1]
    assert len(set(map(tuple, together))) == len(requests)


def test_a_prompt_is_prefilled_once(tiny_model):
    (engine, model), requests, fed = make_engine(tiny_model()), make_requests(Sampling(1), n=8), []
    model.module.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    generate(engine, requests)
    assert sum(fed) == sum(len(request.token_ids) for request in requests) / 8


def test_an_aborted_request_returns_its_tokens_and_can_be_continued(tiny_model):
    engine, requests = make_engine(tiny_model())[0], make_requests(Sampling(30))
    whole, parts = generate(engine, requests), generate(engine, requests, engine.abort)
    assert all(part.finish_reason == "abort" and 0 < len(part.token_ids) < 30 for part in parts)
    rest = [
        Request(request.token_ids + tuple(part.token_ids), Sampling(30 - len(part.token_ids)), request.seed)
        for request, part in zip(requests, parts, strict=True)
    ]
    assert [a.token_ids + b.token_ids for a, b in zip(parts, generate(engine, rest), strict=True)] == tokens_of(whole)


def test_new_weights_reach_running_requests_with_no_stale_cache_or_tied_head(tiny_model):
    engine, requests, new = make_engine(tiny_model())[0], make_requests(Sampling(20)), load(tiny_model(seed=1))
    assert new.lm_head.weight is new.model.embed_tokens.weight
    generations = generate(engine, requests, lambda: engine.load_weights(new.named_parameters(), version=1))
    for request, generation in zip(requests, generations, strict=True):
        switch = generation.versions.index(1)
        assert switch > 0 and generation.versions == [0] * switch + [1] * (20 - switch)
        expected = true_logprobs(new, request, generation.token_ids)
        assert generation.logprobs[switch:] == pytest.approx(expected[switch:], abs=1e-4)


def test_requests_wait_while_the_engine_sleeps_and_cancelled_ones_are_dropped(tiny_model):
    (engine, model), requests, steps = make_engine(tiny_model()), make_requests(Sampling(5), 1, 2), []
    model.head.register_forward_pre_hook(lambda _, inputs: steps.append(len(inputs[0])))

    async def run():
        kept, cancelled = (asyncio.create_task(engine.generate(request)) for request in requests)
        await asyncio.sleep(0.05)
        assert not steps
        await engine.wake()
        await asyncio.sleep(0)
        cancelled.cancel()
        return await kept

    assert len(asyncio.run(run()).token_ids) == 5
    assert steps == [2, 1, 1, 1, 1]


def test_running_out_of_memory_decodes_fewer_rows(tiny_model):
    (engine, model), requests = make_engine(tiny_model()), make_requests(Sampling(10))
    expected, max_rows = tokens_of(generate(engine, requests)), 4

    def allocate(module, inputs):  # stands in for a GPU's allocator
        if len(inputs[0]) > max_rows:
            raise torch.OutOfMemoryError

    model.head.register_forward_pre_hook(allocate)
    assert tokens_of(generate(engine, requests)) == expected
    max_rows = 0
    with pytest.raises(RunError, match="out of memory generating a single response"):
        generate(engine, requests)


@pytest.mark.parametrize("temperature", [0, 1])
def test_diverged_weights_are_reported(tiny_model, temperature):
    engine, model = make_engine(tiny_model())
    model.backbone.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="logits are not finite"):
        generate(engine, make_requests(Sampling(5, temperature)))


def test_the_attention_that_gpus_use_agrees_with_the_cpu_kernel():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 8), torch.randn(3, 2, 9, 8), torch.randn(3, 2, 9, 8)
    mask = visibility_mask(torch.tensor([0, 2, 4]), torch.tensor([9, 5, 5]), 9)[:, None, None]
    expected = attend_part(query, key, value, 0.3, mask=mask)
    torch.testing.assert_close(attend_part_by_products(query, key, value, 0.3, mask=mask), expected)
