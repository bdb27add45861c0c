"""The memory plan against what the GPU path does."""

import numpy as np

from verl_like.config.load import load_config
from verl_like.config.plan import GIB, Device, Layout, ModelShape
from verl_like.config.planner import plan_memory
from verl_like.config.sizes import KERNEL_SWITCH
from verl_like.learner.packing import assign_packs
from verl_like.records import Episode, TokenSequence


def plan_on_h100(shape, longest_prompt, *settings):
    return plan_memory(load_config(settings), shape, Layout(Device("cuda", "GPU", 79 * GIB, True)), longest_prompt)


def test_the_planner_knows_when_kernels_are_off(monkeypatch):
    monkeypatch.delenv(KERNEL_SWITCH, raising=False)
    shape = ModelShape(3_100_000_000, 3_100_000_000, 36, 2048, 2048, 256, 11008, 151936, 16)
    fast, plain = (plan_on_h100(shape, 400, f"target.env.VERL_LIKE_KERNELS={choice}") for choice in (1, 0))
    assert fast.kv_tokens and not plain.kv_tokens
    assert plain.head_chunk_tokens <= fast.head_chunk_tokens // 3


def test_a_pack_has_room_for_the_copies_of_its_prompts():
    shape = ModelShape(8_200_000_000, 8_200_000_000, 36, 4096, 4096, 1024, 12288, 151936, 32)
    plan = plan_on_h100(shape, 8000, "model.master_dtype=bfloat16", "data.max_response_length=16")
    columns = [np.ones(16, kind) for kind in (np.int64, bool, np.float32, np.int32)]
    episodes = [Episode((TokenSequence((1,) * 8000, *columns),))] * 64
    assert len(assign_packs(episodes, plan.token_budget, True)) == 1
    most = max(map(len, assign_packs(episodes, plan.token_budget, True, 0, plan.sharing_cost)))
    # Flash attention's backward pass has a gradient of keys and of values for each query head.
    assert most > 8 and most * 8000 * 4 * shape.query_size < 3 * GIB
