"""Real FSDP2 over gloo gives the oracle's gradient. Each launch of ranks runs many cases."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

from tests.oracle import relative_error
from tests.replay import Replay, assert_equals_oracle, random_groups
from tests.runs import exit_code, processes
from tests.test_gradients import CORRECTIONS, KL_AND_ENTROPY, LORA, OFF_POLICY
from verl_like.config.plan import Sharding
from verl_like.controller.balancing import deal
from verl_like.records import Group, Outcome, Prompt, Reward

GSPO = "actor.policy_loss.loss_mode=gspo"


def on_rank(rank, size, store, models, layouts):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), size, rank)
    for sharding, split in layouts:
        layout = {"sharding": sharding, "split": split, "token_budget": 24}
        for family, path in models.items():
            if split == 1 or family != "lfm2":
                replay = Replay(path, *KL_AND_ENTROPY, **layout)
                assert_equals_oracle(replay)
        shard = replay.learner.policy.masters["model.embed_tokens.weight"]
        assert len(shard.tensor) <= -(-shard.whole_shape[0] // sharding.fsdp_size)

        path = models["llama"]
        assert_equals_oracle(Replay(path, LORA, GSPO, *KL_AND_ENTROPY, *OFF_POLICY, recompute=True, **layout))
        correction = f"algorithm.rollout_correction={CORRECTIONS['token rejection']}"
        assert_equals_oracle(Replay(path, correction, *OFF_POLICY, engine_noise=0.3, **layout))
        # Two short responses leave ranks without a pack, or without a scored token.
        lone = [([*range(5, 20)], [([7], 1.0), ([8], 0.0)], 0.0), *random_groups(2, uniform=(0, 1))]
        assert_equals_oracle(Replay(models["qwen3"], groups=lone, **layout))

        skipping = Replay(path, "actor.ppo_mini_batch_size=1", groups=random_groups(uniform=(0, 2)), **layout)
        skipping.run()
        assert relative_error(skipping.change(), skipping.change(skipping.oracle.train(skipping.mini_batches))) < 1e-3

        for lora in ([], [LORA], ["model.master_dtype=bfloat16"]):
            mixed = Replay(path, *lora, dtype="bfloat16", **layout)
            mixed.run()
            weights, gradient = mixed.updates[0]
            assert relative_error(gradient, mixed.oracle.gradient(weights, mixed.mini_batches[0])[0]) < 0.1


@pytest.mark.parametrize(
    ("size", "layouts"),
    [
        (2, [(Sharding(2), 1), (Sharding(2, param_offload=True, optimizer_offload=True), 2)]),
        pytest.param(3, [(Sharding(3), 1), (Sharding(1), 1)], marks=pytest.mark.slow),
        pytest.param(4, [(Sharding(2), 2), (Sharding(4), 4)], marks=pytest.mark.slow),
    ],
)
def test_gradients_equal_the_oracles(tiny_model, tmp_path, size, layouts):
    models = {family: tiny_model(family) for family in ("llama", "qwen3", "qwen3_moe", "gemma3_text", "lfm2")}
    ranks = [
        processes.Process(target=on_rank, args=(r, size, tmp_path / "store", models, layouts)) for r in range(size)
    ]
    for rank in ranks:
        rank.start()
    assert [exit_code(rank, 400) for rank in ranks] == [0] * size


def test_each_update_is_balanced_over_ranks_and_a_large_group_is_split():
    def group(number, length):
        outcomes = (Outcome(Reward(1.0), 0.0, "stop", length),) * 8
        return Group(number, Prompt((1,) * 10, "", None, "", {}, ""), outcomes, None)

    updates = [[group(0, 4000), *(group(n, 100 * n) for n in range(1, 9))], [group(9, 50), group(10, 9000)]]
    shares = deal(updates, 4, attention_length=1e9, is_skipped=lambda group: group.id == 10)
    lengths = {group.id: group.outcomes[0].num_tokens for group in updates[0] + updates[1]}
    for ids in (range(9), [9]):
        loads = [sum(lengths[s.group_id] * len(s.scores) for s in own if s.group_id in ids) for own in shares]
        assert max(loads) < 1.1 * sum(loads) / 4
    dealt = sorted((share.group_id, index) for own in shares for share in own for index in share.scores)
    assert dealt == [(number, index) for number in range(11) for index in range(8)]
