"""How reward functions are loaded, called and checked, and what they may return."""

import functools
import json
import sys
import threading

import numpy as np
import pytest

from tests.rewards.pools import make_pool, make_prompt, score, scores
from verl_like.errors import RewardError

EXTRA_INFO = {"level": 3, "num_turns": 2, "rollout_reward_scores": {}}


def test_kwargs_gets_verls_four_arguments_and_the_reward_kwargs():
    with make_pool(lambda **kwargs: {"score": 1, "got": kwargs}, reward_kwargs={"weight": 2}) as pool:
        got = score(pool, "four")[0].details["got"]
    expected = {"data_source": "sums", "solution_str": "four", "ground_truth": "4", "extra_info": EXTRA_INFO}
    assert got == {**expected, "weight": 2}


def test_further_arguments_are_asked_for_by_name():
    with make_pool(lambda prompt, finish_reason, num_tokens: {"score": num_tokens, finish_reason: prompt}) as pool:
        assert score(pool, "four")[0].details == {"score": 7, "stop": "What is 2 + 2?"}
    with make_pool(lambda turns: {"score": 1, "turns": turns}) as pool:
        assert score(pool, "four")[0].details["turns"] == [{"role": "assistant", "content": "four"}]


def test_a_batch_function_gets_a_group_as_lists():
    def batch(solution_strs, prompts, finish_reasons, num_tokens, **rest):
        assert sorted(rest) == ["data_sources", "extra_infos", "ground_truths"]
        return [float(text) * len(prompts) for text in solution_strs if text != "skip"]

    with make_pool(batch, reward_manager="batch") as pool:
        pool.check([make_prompt()])
        assert scores(pool, "1", "nan", "2") == [3, None, 6]
        assert all("not a list of 2" in reward.error for reward in score(pool, "1", "skip"))


def test_numbers_and_dicts_become_json_details():
    results = [True, np.float32(0.5), np.bool_(False), {"score": np.int64(2), "parts": np.arange(2), "gap": np.nan}]
    with make_pool(lambda solution_str: results[int(solution_str)]) as pool:
        details = [reward.details for reward in score(pool, *"0123")]
    assert json.loads(json.dumps(details, allow_nan=False)) == [
        *({"score": value, "acc": value} for value in (1, 0.5, 0)),
        {"score": 2, "parts": [0, 1], "gap": None},
    ]


@pytest.mark.parametrize("error_score", [None, -1])
def test_anything_else_is_an_error_and_never_a_zero(error_score):
    results = [float("nan"), float("inf"), None, "1", [1], {"acc": 1}, {"score": None}, 10**400]
    with make_pool(lambda solution_str: results[int(solution_str)], error_score=error_score) as pool:
        rewards = score(pool, *"01234567")
    assert all(reward.error and reward.score == error_score == reward.details["score"] for reward in rewards)
    assert "nan" in rewards[0].error


def test_a_file_imports_its_siblings_and_errors_name_its_line(tmp_path):
    (tmp_path / "weights.py").write_text("WEIGHT = 3\n")
    (tmp_path / "math.py").write_text(
        "import json, math, weights\n"
        "def grade(solution_str):\n"
        "    return math.floor(json.loads(solution_str)) * weights.WEIGHT\n"
    )
    with make_pool(path=tmp_path / "math.py", name="grade") as pool:
        good, bad = score(pool, "2.5", "two")
    assert good.score == 6
    assert bad.error.startswith("JSONDecodeError") and bad.error.endswith("math.py, line 3)")


def test_a_function_in_a_package():
    with make_pool(path="pkg://verl_like.rewards.addition") as pool:
        assert scores(pool, "It is 4.", "It is 5.") == [1, 0]


def test_built_in_rewards_run_in_a_light_process():
    def heavy_modules():
        from verl_like.rewards.builtin import compute_score

        heavy = {"torch", "transformers", "numpy", "pydantic", "sympy", "mpmath", "asyncio"}
        return {**compute_score("sums", "#### 4", 4), "heavy": heavy & set(sys.modules)}

    with make_pool(heavy_modules) as pool:
        assert score(pool, "")[0].details["heavy"] == []
    with make_pool(reward_manager="batch") as pool:
        assert scores(pool, "#### 4", r"\boxed{9^{9^{9^9}}}") == [1, 0]


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        (None, {}, r"reward\.py does not exist.*custom_reward_function\.path"),
        ("def compute_scores(): ...\ndef other(): ...", {}, "did you mean 'compute_scores'"),
        ("\nimport not_installed", {}, r"not_installed.*reward\.py, line 2"),
        ("def compute_score(:", {}, r"SyntaxError.*reward\.py, line 1"),
        ("import os; os._exit(3)", {}, "died while loading.*exit code 3"),
        ("def compute_score(completion): ...", {}, "requires 'completion'.*solution_str.*reward_kwargs"),
        ("def compute_score(solution_strs): ...", {}, "reward_manager=batch"),
        ("def compute_score(): ...", {"reward_kwargs": {"weight": 1}}, "no parameter 'weight'"),
        ("def compute_score(extra_info): extra_info['tests']", {}, r"all 3 trial.*KeyError: 'tests'.*py, line 1"),
        ("def compute_score():\n  while True: pass", {"timeout_s": 0.2}, r"all 3 trial.*reward_model\.timeout_s"),
    ],
)
def test_check_refuses_a_broken_function_with_the_cause(tmp_path, code, settings, message):
    if code is not None:
        (tmp_path / "reward.py").write_text(code)
    with make_pool(path=tmp_path / "reward.py", **settings) as pool, pytest.raises(RewardError, match=message):
        pool.check([make_prompt()])


def test_check_accepts_a_function_that_fails_only_some_trials():
    with make_pool(lambda solution_str: float(solution_str), max_error_rate=0) as pool:
        pool.check([make_prompt()])
        assert scores(pool, "2") == [2]


@pytest.mark.parametrize(
    ("truth", "source", "message"),
    [
        (None, "sums", r"data\.answer_key"),
        (["4"], "sums", "text or a number"),
        (r"\frac{1}{2", "sums", "fails its own grader"),
        ("First add.\nThen it is 4.", "openai/gsm8k", "fails its own grader"),
        ("4", "taco", r"custom_reward_function\.path"),
        ("4", "searchR1_nq", r"custom_reward_function\.path"),
    ],
)
def test_check_names_the_row_that_built_in_rewards_cannot_grade(truth, source, message):
    prompts = [make_prompt("Add.\n#### 4", "openai/gsm8k"), make_prompt(0, "aime"), make_prompt(truth, source, line=9)]
    with make_pool() as pool, pytest.raises(RewardError, match=f"sums.jsonl line 9: .*{message}"):
        pool.check(prompts)


def test_a_function_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(RewardError, match="cannot be sent"):
        make_pool(lambda: lock.locked())


def test_reward_kwargs_without_a_function_are_refused():
    with pytest.raises(RewardError, match=r"custom_reward_function\.path"):
        make_pool(reward_kwargs={"weight": 1})


def test_identity_is_a_name_that_survives_a_move():
    def identity(function=None, **settings):
        return make_pool(function, **settings).identity

    assert identity() == "built-in"
    assert identity(path="/a/reward.py") == identity(path="b/reward.py") == "reward.py:compute_score"
    assert identity(path="pkg://a.b", name="grade") == "pkg://a.b:grade"
    assert identity(functools.partial(score, None)) == identity(score) == "score"
