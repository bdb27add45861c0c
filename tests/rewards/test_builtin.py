import pytest

from verl_like.errors import RewardError
from verl_like.rewards import addition
from verl_like.rewards.builtin import compute_score

PADDING = "\nAnd so on." * 40


@pytest.mark.parametrize(
    ("source", "response", "score"),
    [
        *[("openai/gsm8k", reply, 1) for reply in ("#### 72", "#### 72.", "#### 72.0", "####72", "#### $72")],
        ("openai/gsm8k", "#### 73", 0),
        ("openai/gsm8k", r"\boxed{72}", 0),
        ("openai/gsm8k", "#### 72" + PADDING, 0),
        ("lighteval/MATH", r"\boxed{\frac{144}{2}}" + PADDING, 1),
        ("DigitalLearningGmbH/MATH-lighteval", "Answer: 72", 0),
        ("HuggingFaceH4/MATH-500", "#### 72", 0),
        ("math_dapo", "answer : $72$", 1),
        ("math_dapo", "Answer:\n\\boxed{72}", 1),
        ("math_dapo", "Answer: 72" + PADDING, -1),
        ("math", "Answer: 73", -1),
        ("math_dapo_reasoning", "#### 72", -1),
        ("aime2024", r"\boxed{72}", -1),
        ("hiyouga/geometry3k", "<think>a\nb</think> \\boxed{72}", 1),
        ("hiyouga/geometry3k", r"<think>a</think> \boxed{73}", 0.1),
        ("hiyouga/geometry3k", r"< think > a < / think > \boxed{72}", 1),
        ("hiyouga/geometry3k", r"So <think>a</think> \boxed{72}", 0.9),
        ("hiyouga/geometry3k", r"<think>\boxed{73}</think>", 0),
        *[("train", reply, 1) for reply in ("#### 72", "Answer: 72", r"\boxed{72}")],
        ("numina_olympiads", r"\boxed{9^{9^{9^9}}}", 0),
    ],
)
def test_each_source_keeps_its_format_and_scale(source, response, score):
    assert compute_score(source, response, "72")["score"] == pytest.approx(score)


def test_details_hold_accuracy_and_the_prediction():
    assert compute_score("math_dapo", "Answer: **$71$**.", 72) == {"score": -1, "acc": 0, "pred": "71"}
    assert compute_score("math_dapo", "No idea.", 72)["pred"] == "[INVALID]"


def test_a_missing_truth_is_an_error_and_not_a_zero():
    with pytest.raises(RewardError, match=r"data\.answer_key"):
        compute_score("train", "#### 1", None)


@pytest.mark.parametrize(
    ("reply", "finish_reason", "score"),
    [
        ("27 + 2 = 29.", "stop", 1),
        ("31-29", "stop", 1),
        ("27 + 2 = 29", "length", 0),
        ("29 is 27 + 2", "stop", 0),
        ("29.5", "stop", 0),
        ("-29", "stop", 0),
        ("No idea.", "stop", 0),
    ],
)
def test_addition_wants_a_finished_reply_whose_last_number_is_right(reply, finish_reason, score):
    expected = {"score": score, "acc": score, "ended": finish_reason == "stop"}
    assert addition.compute_score(reply, "29", finish_reason) == expected
