"""What every engine must do, and the traps of each server. An engine is started once, and used for all its tests."""

import asyncio
import contextlib
import dataclasses
import itertools
import pickle
import random
from pathlib import Path

import peft
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests import servers
from tests.test_engine import tokens_of, true_logprobs
from tests.tiny import EOS, VOCABULARY, save_model
from verl_like.cluster.host import Host
from verl_like.config.load import load_config
from verl_like.config.plan import Device, MemoryPlan
from verl_like.errors import RunError, WorkerFailure
from verl_like.models.files import read_model_files
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.servers import sglang
from verl_like.rollout.engines.servers.api import Leg, Refused
from verl_like.rollout.engines.servers.plan import plan_server
from verl_like.rollout.engines.servers.stock import StockServer
from verl_like.weights.adapters import AdapterStore
from verl_like.weights.broadcast import BrokenChannel

STOPS = frozenset(range(6))
# Long enough to fill a block of vLLM's prefix cache, which holds 128 tokens on a CPU.
LONG_PROMPT = tuple(random.Random(1).choices(range(6, len(VOCABULARY)), k=140))
ROPE = {"rope_theta": 500.0}
# On a CPU, SGLang pads an MLP to a multiple of 32, but not its adapter.
SHAPE = {"tie_word_embeddings": True, "intermediate_size": 64}


class Subject:
    """An engine, and a plain transformers model with the same weights."""

    def __init__(self, kind, folder, stack):
        self.name, _, lora = kind.partition("+")
        self.loop, self.versions, self.models = asyncio.new_event_loop(), itertools.count(), {}
        stack.callback(self.loop.close)
        path = save_model(folder / "model", "llama" if lora else "qwen2", **SHAPE)
        GenerationConfig(do_sample=True, temperature=0.1, top_k=2, max_new_tokens=3).save_pretrained(path)
        settings = {"model.path": path, "model.lora_rank": 1 if lora else 0, "model.override_config": ROPE}
        settings |= {"data.max_prompt_length": 156, "data.max_response_length": 100, "rollout.name": "torch"}
        if self.name in servers.CPU_OPTIONS:
            counts = {"enable_prompt_tokens_details": True} if self.name == "vllm" else {}
            settings |= servers.engine_settings(self.name, **counts)
        config = load_config([settings])
        files, memory = read_model_files(config.model), MemoryPlan("float32", 256, 16, False, 16, 0)
        if self.name != "torch":
            stack.enter_context(servers.no_network())
        if self.name == "stock":
            self.engine = self._stock_server(plan_server(config, files, memory), folder, stack)
        else:
            host = Host(config, files, memory, Device("cpu", "CPU", 0, False), rank=None)
            stack.callback(lambda: self.run(host.close()))
            self.engine = self.run(host.start_engine())

        shape = AutoConfig.from_pretrained(path, rope_parameters={"rope_type": "default", **ROPE})
        self.model = AutoModelForCausalLM.from_pretrained(path, config=shape, dtype=torch.float32)
        if lora:
            peft.get_peft_model(self.model, peft.LoraConfig(r=1, lora_alpha=16, target_modules="all-linear"))
        self.run(self.update())
        self.run(self.engine.wake())

    def _stock_server(self, plan, folder, stack):
        overrides = '--hf-overrides {"rope_theta":500.0,"rope_parameters":{"rope_theta":500.0,"rope_type":"default"}}'
        process = servers.start_stock_vllm(plan.files.path, folder / "log", options=overrides)
        stack.callback(process.kill)
        servers.wait_until_serving(process, folder / "log")
        store = AdapterStore(folder / "bucket", "run", plan.adapter_config, plan.form)
        engine = StockServer("http://127.0.0.1:8000", plan, store, lambda: None)
        stack.callback(lambda: self.run(engine.close()))
        self.run(engine.start())
        return engine

    def run(self, coroutine):
        return self.loop.run_until_complete(asyncio.wait_for(coroutine, 180))

    async def update(self):
        """A change so large that nothing of the old weights could pass for the new."""
        version, trained = next(self.versions), {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        generator = torch.Generator().manual_seed(version)
        for name, weight in trained.items():
            scale = 0.06 if "lora" in name else 0.2
            weight.data = scale * torch.randn(weight.shape, generator=generator) + ("norm" in name)
        self.models[version] = {name: weight.detach() for name, weight in trained.items()}
        await self.engine.load_weights(self.models[version].items(), version)
        return version

    def generate(self, requests, meanwhile=None):
        async def run():
            running = asyncio.gather(*map(self.engine.generate, requests))
            if meanwhile:
                # This one ends when the others are under way.
                await self.engine.generate(Request((9,), Sampling(3), 0))
                await meanwhile()
            return await running

        return self.run(run())

    def assert_right(self, requests, generations):
        """Each token's log-prob is that of the weights whose version it carries."""
        for request, generation in zip(requests, generations, strict=True):
            expected = {}
            for version in sorted(set(generation.versions)):
                for name, weight in self.models[version].items():
                    self.model.get_parameter(name).data = weight
                expected[version] = true_logprobs(self.model, request, generation.token_ids)
            own = [expected[version][at] for at, version in enumerate(generation.versions)]
            assert len(own) == len(generation.token_ids) and generation.logprobs == pytest.approx(own, abs=1e-4)


def tries(aim):
    """On a busy machine, a call may reach a server too early or too late for its aim. Each try must be right."""
    yield from range(20)
    pytest.fail(f"No try managed to {aim}.")


SERVERS = ["vllm", "vllm+lora", "sglang", "sglang+lora", "stock+lora"]


@pytest.fixture(
    scope="module", params=["torch", "torch+lora", *(pytest.param(kind, marks=pytest.mark.slow) for kind in SERVERS)]
)
def subject(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Subject(request.param, tmp_path_factory.mktemp("engine"), stack)


@pytest.fixture
def server(subject):
    if subject.name not in servers.CPU_OPTIONS:
        pytest.skip("only for the servers that we start")
    return subject.engine


def make_requests(sampling, n=2):
    prompts = [(7, 8, 9), (40,), LONG_PROMPT]
    return [Request(prompt, sampling, seed) for prompt in prompts for seed in range(2**62, 2**62 + n)]


@pytest.mark.parametrize("temperature", [0.6, 1])
def test_logprobs_follow_large_updates_and_no_cache_outlives_one(subject, temperature):
    requests = make_requests(Sampling(8, temperature))
    before = subject.generate(requests)
    version = subject.run(subject.update())
    after = subject.generate(requests)
    assert all(generation.versions == [version] * 8 for generation in after) and tokens_of(before) != tokens_of(after)
    subject.assert_right(requests * 2, before + after)


def test_a_response_ends_with_its_stop_token_or_at_its_limit(subject):
    requests = make_requests(Sampling(12, 2.0, stop_token_ids=STOPS), n=6)
    generations = subject.generate(requests)
    assert {generation.finish_reason for generation in generations} == {"stop", "length"}
    for generation in generations:
        *body, last = generation.token_ids
        assert not STOPS.intersection(body) and (last in STOPS or len(body) == 11)
        assert generation.finish_reason == ("stop" if last in STOPS else "length")
    subject.assert_right(requests, generations)


def test_the_models_own_end_token_counts_only_if_asked_and_the_whole_context_can_be_used(subject):
    prompt = (*LONG_PROMPT, *LONG_PROMPT[:16])
    stops = [frozenset(), frozenset([len(VOCABULARY) - 1])]
    requests = [Request(prompt, Sampling(100, 2.0, stop_token_ids=ids), seed) for ids in stops for seed in range(6)]
    generations = subject.generate(requests)
    assert all(len(generation.token_ids) == 100 for generation in generations[:6])
    assert all(any(EOS in g.token_ids[:-1] for g in half) for half in (generations[:6], generations[6:]))


def test_seeds_repeat_and_neighbouring_seeds_differ(subject):
    requests = make_requests(Sampling(8, 2.0), n=3)
    first = tokens_of(subject.generate(requests))
    assert tokens_of(subject.generate(requests[::-1])) == first[::-1] and len(set(map(tuple, first))) == len(first)


@pytest.mark.parametrize(
    ("sampling", "most_likely"), [(Sampling(6, 0), 1), (Sampling(6, 2.0, top_k=3), 3), (Sampling(6, top_p=1e-6), 1)]
)
def test_greedy_and_truncated_sampling(subject, sampling, most_likely):
    subject.run(subject.update())
    requests = make_requests(sampling)
    generations = subject.generate(requests)
    for request, generation in zip(requests, generations, strict=True):
        logits = subject.model(torch.tensor([[*request.token_ids, *generation.token_ids[:-1]]])).logits[0, -6:]
        assert (logits.topk(most_likely).indices == torch.tensor(generation.token_ids)[:, None]).any(-1).all()
    if sampling.top_k and subject.name in ("torch", "sglang"):  # vLLM is started otherwise for a run that truncates
        subject.assert_right(requests, generations)


def test_an_aborted_request_returns_its_tokens_and_can_be_continued(subject):
    requests = make_requests(Sampling(100), n=1)
    for _ in tries("abort every response midway"):
        parts = subject.generate(requests, subject.engine.abort)
        subject.assert_right(requests, parts)
        if all(part.finish_reason == "abort" and 0 < len(part.token_ids) < 100 for part in parts):
            break
    rest = [
        dataclasses.replace(request, token_ids=(*request.token_ids, *part.token_ids), sampling=Sampling(2))
        for request, part in zip(requests, parts, strict=True)
    ]
    joined = [a.token_ids + b.token_ids for a, b in zip(parts, subject.generate(rest), strict=True)]
    longest = make_requests(Sampling(max(map(len, joined))), n=1)
    assert all(
        whole[: len(own)] == own for whole, own in zip(tokens_of(subject.generate(longest)), joined, strict=True)
    )


def test_a_response_that_spans_an_update_has_the_right_version_and_logprob_on_every_token(subject):
    requests = make_requests(Sampling(100, 0.6), n=1)
    for _ in tries("have every response span the update"):
        generations = subject.generate(requests, subject.update)
        assert all(len(g.token_ids) == 100 and g.versions == sorted(g.versions) for g in generations)
        subject.assert_right(requests, generations)
        if all(len(set(generation.versions)) == 2 for generation in generations):
            break


def test_an_update_also_reaches_requests_that_are_still_queued(subject):
    requests = [Request((7, 8), Sampling(12), seed) for seed in range(80)]

    async def run():
        running = [asyncio.create_task(subject.engine.generate(request)) for request in requests]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        return await subject.update(), await asyncio.gather(*running)

    for _ in tries("begin some responses before the update and some after it"):
        version, generations = subject.run(run())
        subject.assert_right(requests, generations)
        if {generation.versions[0] for generation in generations} == {version - 1, version}:
            break


def test_requests_wait_through_a_sleep_and_cancelled_ones_are_dropped(subject):
    engine, requests = subject.engine, make_requests(Sampling(5), n=1)

    async def run():
        cancelled = asyncio.create_task(engine.generate(Request((9,), Sampling(100), 0)))
        await engine.generate(Request((9,), Sampling(2), 0))
        cancelled.cancel()
        await engine.sleep()
        waiting = asyncio.gather(*map(engine.generate, requests))
        version = await subject.update()
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        await engine.wake()
        return version, await waiting

    version, generations = subject.run(run())
    assert all(generation.versions == [version] * 5 for generation in generations)
    subject.assert_right(requests, generations)


def test_a_server_listens_on_loopback_alone_and_obeys_only_its_key(subject, server):
    family = [top := psutil.Process(server.process.child.pid), *top.children(recursive=True)]
    listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    key = server.api._headers["Authorization"].split()[1]
    assert not any(key in " ".join(process.cmdline()) for process in family)

    stranger = type(server.api)(server.api._url, "guess", 10)
    for call in (stranger.flush_cache(), stranger.sleep(True), stranger.generate(Leg("a", [7], Sampling(1), 0, None))):
        with pytest.raises(Refused) as refusal:
            subject.run(call)
        assert refusal.value.status in (401, 403)
    subject.run(stranger.disconnect())


def test_a_groups_requests_share_the_prefix_cache(subject, server):
    subject.run(subject.update())
    legs = [Leg(f"cached-{seed}", LONG_PROMPT, Sampling(2), seed, server._adapter) for seed in range(2)]
    first, second = (subject.run(server.api.generate(leg)).num_cached for leg in legs)
    assert first == 0 and second >= 128


def test_a_token_outside_the_vocabulary_never_reaches_a_server(subject, server):
    with pytest.raises(RunError, match="the model knows"):
        subject.generate([Request((7, 5000), Sampling(2), 0)])
    assert len(subject.generate([Request((7,), Sampling(2), 0)])[0].token_ids) == 2


def test_sglang_takes_weights_through_its_tensor_call(subject, server, monkeypatch):
    if subject.name != "sglang" or server._adapter:
        pytest.skip("only SGLang takes a CPU's tensors this way")
    # Stands in for a GPU's memory handles, by sending the values.
    monkeypatch.setattr(sglang, "_handles", lambda bucket: pickle.dumps(list(bucket.items())))
    monkeypatch.setattr(server, "_plan", dataclasses.replace(server._plan, free_share=1.0))
    requests = make_requests(Sampling(4))
    subject.generate(requests)

    def broken_off():
        yield from itertools.islice(subject.models[0].items(), 3)
        raise BrokenChannel

    with pytest.raises(BrokenChannel):
        subject.run(server.load_weights(broken_off(), 0))
    subject.run(subject.update())
    subject.run(server.wake())
    subject.assert_right(requests, subject.generate(requests))


def test_a_dead_server_is_a_failure_that_shows_its_log_and_leaves_nothing_behind(subject, server):
    family = [top := psutil.Process(server.process.child.pid), *top.children(recursive=True)]
    shared = {Path(m.path) for process in family for m in process.memory_maps() if m.path.startswith("/dev/shm/psm")}
    top.kill()
    with pytest.raises(WorkerFailure, match=r"did not answer .* Its log ends"):
        subject.generate([Request((7,), Sampling(2), 0)])
    subject.run(server.close())
    alive = psutil.wait_procs(family, timeout=10)[1]
    assert not [process for process in alive if process.status() != "zombie"] and not server._scratch.exists()
    assert not [file for file in shared if file.exists()]
