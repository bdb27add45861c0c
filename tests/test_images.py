"""With images, engine and learner give what transformers' own processor and model give."""

import datetime
import os
import random

import pytest
import torch
import torch.distributed as dist

from tests.oracle import relative_error
from tests.replay import Replay, assert_equals_oracle, from_all_ranks
from tests.runs import exit_code, processes
from tests.test_engine import generate
from tests.test_gradients import KL_AND_ENTROPY, LORA
from tests.tiny import VOCABULARY
from tests.tiny_vision import MIXED_ROWS, VISION_FAMILIES, stock_processor, write_rows
from verl_like.config.load import load_config
from verl_like.config.plan import Sharding
from verl_like.data.prompts import load_prompts
from verl_like.models.files import read_model_files
from verl_like.models.vision import tower_of
from verl_like.rollout.engines.base import Request, Sampling
from verl_like.rollout.engines.torch.engine import TorchEngine
from verl_like.rollout.images import ImageDecoder

FROZEN = "actor.freeze_vision_tower=true"
IMAGE_TOKEN = len(VOCABULARY)


class ImagePrompt(list):
    """Token ids, with our decoded `images` and the stock processor's `model_inputs`."""


def image_groups(path, file):
    """For `MIXED_ROWS`. One response of each group ends with the model's own image token."""
    config, rng, stock = load_config([{"model.path": path}]), random.Random(0), stock_processor(path)
    files, groups = read_model_files(config.model), []
    prompts = load_prompts(
        [file], config.data, files.tokenizer, max_samples=None, seed=0, key="", image_processor=files.images
    )
    for prompt, (_, pictures) in zip(prompts, MIXED_ROWS, strict=True):
        inputs = dict(stock(text=[prompt.text], images=pictures or None, return_tensors="pt"))
        row = ImagePrompt(inputs.pop("input_ids")[0].tolist())
        assert row == list(prompt.token_ids)
        del inputs["attention_mask"]
        row.images, row.model_inputs = tuple(map(ImageDecoder(files.images, False).decode, prompt.images)), inputs
        responses = [[rng.randrange(IMAGE_TOKEN) for _ in range(rng.randint(1, 8))] for _ in range(3)]
        responses[0].append(IMAGE_TOKEN)
        groups.append((row, [(ids, rng.random()) for ids in responses], 0.0))
    return groups


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("images") / "rows.parquet")


@pytest.fixture(params=VISION_FAMILIES)
def model_and_groups(request, tiny_model, rows_file):
    path = tiny_model(request.param)
    return path, image_groups(path, rows_file)


def count_tower_calls(*models):
    calls = []
    for model in models:
        next(iter(tower_of(model.module).values())).register_forward_hook(lambda *_: calls.append(1))
    return calls


def is_of_tower(name):
    return name.split(".")[1] in ("visual", "vision_model", "connector")


@pytest.mark.parametrize("settings", [[], [LORA], [FROZEN], [LORA, FROZEN]], ids=str)
def test_gradients_equal_the_oracles(model_and_groups, settings):
    path, groups = model_and_groups
    replay = Replay(path, *KL_AND_ENTROPY, *settings, groups=groups, token_budget=200, recompute=LORA in settings)
    assert_equals_oracle(replay)
    weights, gradient = replay.updates[0]
    of_tower = {name: values for name, values in gradient.items() if is_of_tower(name)}
    assert bool(of_tower) == (FROZEN not in settings)
    if of_tower:
        expected = replay.oracle.gradient(weights, replay.mini_batches[0])[0]
        assert relative_error(of_tower, {name: expected[name] for name in of_tower}) < 1e-5


@pytest.mark.parametrize("settings", [[], [FROZEN]], ids=str)
def test_engine_and_learner_agree_and_encode_an_image_once(model_and_groups, settings):
    path, groups = model_and_groups
    replay = Replay(path, *KL_AND_ENTROPY, *settings, groups=groups, token_budget=1000)
    with replay.learner.reference() as reference:
        calls = count_tower_calls(replay.learner.model, reference.model)
    sampling = Sampling(12, stop_token_ids=frozenset([*range(6), IMAGE_TOKEN, IMAGE_TOKEN + 1]))
    requests = [Request(tuple(row), sampling, seed, row.images) for row, _, _ in groups for seed in range(3)]
    generations = generate(TorchEngine(replay.learner.model, 64, prefill_tokens=1000), requests)

    replay.oracle.rows = [(groups[index // 3][0], g.token_ids) for index, g in enumerate(generations)]
    with torch.no_grad():
        expected = replay.oracle.forward(replay.oracle.model, range(len(requests)))[0]
    for generation, logprobs in zip(generations, expected, strict=True):
        assert generation.logprobs == pytest.approx(logprobs[: len(generation.logprobs)].tolist(), abs=1e-4)
    assert generations[0].logprobs != generations[3].logprobs
    # Trained: one call each for prefill, reference and update. Frozen: one for each image, in prefill.
    assert len(calls) == (3 if settings else 1)
    replay.run()
    assert len(calls) == 3


def test_a_resumed_request_keeps_its_images(model_and_groups):
    path, groups = model_and_groups
    engine = TorchEngine(Replay(path, groups=groups).learner.model, 3, prefill_tokens=30)
    requests = [Request(tuple(row), Sampling(12), seed, row.images) for row, _, _ in groups for seed in range(2)]

    async def preempt():
        await engine.sleep()
        await engine.wake()

    for resumed, whole in zip(generate(engine, requests, preempt), generate(engine, requests), strict=True):
        assert resumed.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def on_rank(rank, store, paths, rows_file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    for path in paths:
        groups = image_groups(path, rows_file)
        for settings in ([], [LORA], [FROZEN]):
            options = {"sharding": Sharding(2), "recompute": LORA in settings}
            # Equally long, so that each rank gets one of the groups.
            image, responses, _ = groups[0]
            pair = [groups[0], ([7] * len(image), responses, 0.0)]
            replay = Replay(path, *KL_AND_ENTROPY, *settings, groups=pair, **options)
            seen, forward = [], replay.learner.policy.forward
            replay.learner.policy.forward = lambda pack, seen=seen, run=forward: seen.extend(pack.images) or run(pack)
            assert_equals_oracle(replay)
            assert sorted(from_all_ranks(bool(seen))) == [False, True]
            # With packs this small, images are cut in two and ranks' slices have none.
            replay = Replay(path, *KL_AND_ENTROPY, *settings, groups=groups, split=2, token_budget=20, **options)
            assert_equals_oracle(replay)


def test_two_ranks_of_which_one_has_an_image(tiny_model, rows_file, tmp_path):
    arguments = tmp_path / "store", list(map(tiny_model, VISION_FAMILIES)), rows_file
    ranks = [processes.Process(target=on_rank, args=(rank, *arguments)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    assert [exit_code(rank, 400) for rank in ranks] == [0, 0]
