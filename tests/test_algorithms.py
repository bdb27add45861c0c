import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_like.algorithms.advantages import GroupReturns, Returns, estimate_advantages, token_returns
from verl_like.algorithms.kl import kl_estimate, next_kl_coef
from verl_like.algorithms.schedules import learning_rate, mini_batches
from verl_like.config.schema.actor import ActorConfig, OptimConfig
from verl_like.config.schema.algorithm import AlgorithmConfig, KlControlConfig
from verl_like.learner.packing import assign_packs, build_pack
from verl_like.records import Episode, TokenSequence

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def advantages(rewards, **config):
    group = GroupReturns([Returns.summarize(reward, np.full(3, reward)) for reward in rewards])
    return [advantage.offset for advantage in estimate_advantages([group], AlgorithmConfig(**config))[0]]


def test_the_worked_example():
    assert advantages([1.0, 0, 0, 0]) == pytest.approx([1.499997, *[-0.499999] * 3], abs=1e-7)
    assert advantages([1.0, 0, 0, 0], norm_adv_by_std_in_grpo=False) == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1.0, 0, 0, 0], adv_estimator="rloo") == pytest.approx([1, *[-1 / 3] * 3])


@seeded
@given(st.floats(-1e6, 1e6), st.integers(2, 20), st.sampled_from(["grpo", "rloo"]))
def test_equal_rewards_give_exactly_zero(reward, n, estimator):
    assert advantages([reward] * n, adv_estimator=estimator) == [0] * n


def test_a_token_that_was_not_sampled_resets_the_running_return():
    config = AlgorithmConfig(adv_estimator="reinforce_plus_plus", gamma=0.5)
    returns = token_returns(np.array([1.0, 2, 4, 8]), np.array([True, False, True, False]), config)
    assert returns.tolist() == [2, 2, 8, 8]


def test_k3_is_clamped():
    assert kl_estimate(torch.tensor([-100.0, 0.0]), torch.tensor([0.0, -100.0]), "k3").tolist() == [10, 10]


def test_the_adaptive_kl_coefficient():
    config = KlControlConfig(type="adaptive", target_kl=0.1, horizon=100)
    assert [next_kl_coef(1, kl, 50, config) for kl in (0, 0.11, 9)] == pytest.approx([0.9, 1.05, 1.1])
    assert next_kl_coef(1, 9, 50, KlControlConfig()) == 1


def test_learning_rates():
    def rates(**config):
        return [learning_rate(step, 6, OptimConfig(lr=2, **config)) for step in range(6)]

    assert rates(lr_warmup_steps=-1, lr_warmup_steps_ratio=0.7) == [0, 0.5, 1, 1.5, 2, 2]
    assert rates(lr_warmup_steps=2, lr_warmup_steps_ratio=0.7) == [0, 1, 2, 2, 2, 2]
    cosine = rates(lr_warmup_steps=3, lr_scheduler_type="cosine", min_lr_ratio=0.5)
    assert cosine[3:] == pytest.approx([2, 1.75, 1.25])


def test_mini_batches():
    plain = ActorConfig(ppo_mini_batch_size=4, ppo_epochs=2)
    assert mini_batches(range(6), plain, [0]) == [[0, 1, 2, 3], [4, 5]] * 2
    first, second = mini_batches(range(9), ActorConfig(ppo_epochs=2, shuffle=True), [0])
    assert first != second and sorted(first) == sorted(second) == list(range(9))


@seeded
@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.lists(st.lists(st.booleans(), max_size=8), min_size=1, max_size=5)),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 60),
    st.booleans(),
)
def test_packs_hold_each_episode_once_within_budget_and_score_each_sampled_token(groups, budget, share):
    # A token's id is 1000 x its group + its position, so a label is one more than the token that predicts it.
    episodes = [
        Episode((TokenSequence(tuple(ids[:length]), np.array(ids[length:]), np.array([*mask, True]), None, None),))
        for number, (length, masks) in enumerate(groups)
        for mask in masks
        for ids in [range(1000 * number, 1000 * number + length + len(mask) + 1)]
    ]
    packs = assign_packs(episodes, budget, share)
    assert sorted(index for members in packs for index in members) == list(range(len(episodes)))
    for members in packs:
        pack = build_pack([episodes[index] for index in members], share, torch.device("cpu"))
        assert len(pack.token_ids) <= budget or len(members) == 1
        assert torch.equal(pack.token_ids[pack.scored] + 1, pack.labels)
        assert torch.equal(pack.token_ids % 1000, pack.positions)
        assert len(pack.labels) == sum(pack.episode_lengths)
