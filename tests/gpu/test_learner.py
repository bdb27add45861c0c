"""Whole updates on the GPU path."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.gpu.device import DEVICE, DTYPE_NAME, IN_BFLOAT16, ON_GPU
from tests.oracle import relative_error
from tests.replay import Replay, random_groups
from tests.test_gradients import KL_AND_ENTROPY, LORA
from tests.test_images import image_groups
from tests.tiny import FAMILIES
from tests.tiny_vision import VISION_FAMILIES, write_rows
from verl_like.config.plan import Sharding

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


def replay_of(path, *settings, **options):
    replay = Replay(path, *settings, dtype=DTYPE_NAME, device=DEVICE, **options)
    assert replay.learner.model.uses_kernels
    return replay


def assert_right_gradient(replay):
    replay.run()
    weights, gradient = replay.updates[-1]
    expected, _ = replay.oracle.gradient(weights, replay.mini_batches[-1])
    assert relative_error(gradient, expected) < (0.15 if IN_BFLOAT16 else 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny_model, family, uncompiled):
    assert_right_gradient(replay_of(tiny_model(family), *KL_AND_ENTROPY, groups=random_groups(2)))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_each_vision_family(tiny_model, family, tmp_path, uncompiled):
    groups = image_groups(tiny_model(family), write_rows(tmp_path / "rows.parquet"))
    assert_right_gradient(replay_of(tiny_model(family), *KL_AND_ENTROPY, groups=groups, token_budget=200))


@slow
@pytest.mark.parametrize("offloads", [False, True])
def test_fsdp2_on_one_rank(tiny_model, offloads, uncompiled, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layout = {"sharding": Sharding(1, offloads, offloads), "takes_turns": offloads}
        assert_right_gradient(replay_of(tiny_model("qwen3"), *KL_AND_ENTROPY, groups=random_groups(2), **layout))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "settings", "recompute", "num_graphs"),
    [
        ("qwen3", [], True, 2),
        # The first layer's input has no gradient.
        pytest.param("qwen2", [LORA], False, 3, marks=slow),
        # With gradients, layers with a window have a graph of their own.
        pytest.param("gemma3_text", [], False, 3, marks=slow),
        pytest.param("qwen2_5_vl", [], True, 4, marks=slow),
        pytest.param("qwen3_vl", [], False, 4, marks=slow),
        pytest.param("idefics3", [], False, 2, marks=slow),
    ],
)
def test_layers_and_packs_of_all_shapes_share_their_graphs(
    tiny_model, tmp_path, graphs, family, settings, recompute, num_graphs
):
    """For each kind of layer, one graph with gradients and one without."""
    path = tiny_model(family)
    has_images = family in VISION_FAMILIES
    groups = image_groups(path, write_rows(tmp_path / "rows.parquet")) if has_images else random_groups(6)
    replay = replay_of(path, *settings, groups=groups, recompute=recompute, token_budget=30)
    shapes = set()
    replay.learner.model.backbone.norm.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape))
    assert_right_gradient(replay)
    assert len(shapes) > 2
    assert graphs() == num_graphs


@slow
@pytest.mark.skipif(ON_GPU, reason="on a GPU, the test above generates code")
def test_generated_code(tiny_model):
    torch._dynamo.reset()
    assert_right_gradient(replay_of(tiny_model("qwen3"), token_budget=30))


def test_reference_gradients_and_moments_leave_the_device(tiny_model, uncompiled):
    replay = replay_of(tiny_model(), *KL_AND_ENTROPY, "actor.ppo_mini_batch_size=2", takes_turns=True)
    replay.run()
    weights, gradient = replay.updates[0]
    expected, _ = replay.oracle.gradient(weights, replay.mini_batches[0])
    assert relative_error(gradient, expected) < (0.15 if IN_BFLOAT16 else 1e-5)
    learner = replay.learner
    with learner.reference() as reference:
        assert all(weight.numel() for weight in reference.model.module.parameters())
    assert not any(weight.numel() for weight in reference.model.module.parameters())
    assert not any(shard.tensor.grad.numel() for shard in learner.policy.masters.values())
    moments = [shard.tensor for key, shard in learner.state().items() if key.startswith("exp_avg")]
    assert all(moment.is_cpu and moment.any() for moment in moments)
    if not IN_BFLOAT16:
        assert relative_error(replay.change(), replay.change(replay.oracle.train(replay.mini_batches))) < 1e-3


@pytest.mark.skipif(not ON_GPU, reason="test_real_shapes.py shows it on a device that has no values")
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl"])
def test_no_pack_waits_for_the_device(tiny_model, tmp_path, family, uncompiled):
    path = tiny_model(family)
    groups = image_groups(path, write_rows(tmp_path / "rows.parquet")) if "vl" in family else None
    replay = replay_of(path, *KL_AND_ENTROPY, groups=groups)
    accumulate = replay.learner.accumulate

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return accumulate(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    replay.learner.accumulate = strictly
    assert_right_gradient(replay)


def test_a_model_that_fails_the_first_trial_says_that_it_is_slow(tiny_model, caplog):
    with mock.patch("verl_like.models.language_model.agree", side_effect=[False, True]):
        model = Replay(tiny_model(), dtype=DTYPE_NAME, device=DEVICE).learner.model
    assert not model.uses_kernels and "a sequence at a time" in caplog.text
