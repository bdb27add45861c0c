"""Compiled layers and flash attention under FSDP2, and flash attention under sequence parallelism."""

import datetime
import functools
import os

import pytest
import torch
import torch.distributed as dist

import tests.gpu.conftest  # noqa: F401 (in each rank)
from tests.gpu.device import ON_GPU
from tests.replay import Replay, assert_equals_oracle
from tests.test_gradients import KL_AND_ENTROPY
from verl_like.config.plan import Sharding
from verl_like.models import compiled


def on_rank(rank, store, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=300), 2, rank)
    compiled._compiled_forward = functools.cache(lambda: torch.compile(compiled._forward, backend="aot_eager"))
    for split in (1, 2):
        layout = {"sharding": Sharding(2), "split": split, "token_budget": 24, "recompute": True, "takes_turns": True}
        replay = Replay(path, *KL_AND_ENTROPY, **layout)
        assert replay.learner.model.uses_kernels
        assert_equals_oracle(replay)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 3


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="its ranks are CPU processes")
def test_gradients_equal_the_oracles(tiny_model, tmp_path):
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store", tiny_model("qwen3")), nprocs=2)
