"""The maths grader. The cases here and in `grader-cases.jsonl` are model-labelled."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_like.rewards import grade_math

CASES = [json.loads(line) for line in Path(__file__).with_name("grader-cases.jsonl").read_text("utf-8").splitlines()]
# Each line is `answer == truth` or `answer != truth`, with two spaces on either side of the sign.
PAIRS = [
    line
    for line in Path(__file__).with_name("answer-pairs.txt").read_text("utf-8").splitlines()
    if line and not line.startswith("#")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_labelled_case(case):
    assert grade_math(case["response"], case["truth"]) is case["correct"]


@pytest.mark.parametrize("pair", PAIRS)
def test_answer_pair(pair):
    equal = "  ==  " in pair
    answer, truth = pair.split("  ==  " if equal else "  !=  ")
    assert grade_math(rf"So \boxed{{{answer}}}.", truth) is equal
    assert grade_math(f"Answer: {answer}\nThat is all.", truth) is equal


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        (r"\boxed 5", True),
        (r"$\boxed {5}$", True),
        (r"\fbox{5}", True),
        (r"\boxed{\boxed{5}}", True),
        (r"\boxed{5", False),
        (r"\boxed{5}, no: \boxed{6", False),
        (r"\boxed{5} \boxed{ }", False),
        ("####5", True),
        ("#### Answer: 5", True),
        ("Answer: 4\n#### 5\r\n", True),
        ("FINAL ANSWER : 5", True),
        ("**Answer:** 5", True),
        ("**Answer**: 5", True),
        ("**Answer:** **5**.", True),
        ("5", False),
        ("", False),
        (r"<think>\boxed{5}", False),
        (r"so \boxed{5}</think>No idea.", False),
        (r"so \boxed{4}</think>Answer: 5", True),
        (r"<think>a</think>\boxed{5}<think>\boxed{4}</think>", True),
    ],
)
def test_where_the_answer_is_found(response, correct):
    assert grade_math(response, "5") is correct


@pytest.mark.parametrize(
    "truth",
    [
        1200,
        1200.0,
        np.int64(1200),
        np.float32(1200),
        Decimal("1.2e3"),
        "2*600=<<2*600=1200>>1200\n#### 1,200",
        r"Since $\boxed{3}$ fails, it is $\boxed{1200}$.",
    ],
)
def test_truth_may_be_a_number_or_a_worked_solution(truth):
    assert grade_math("#### 1200", truth)
    assert not grade_math("#### 3", truth)


@pytest.mark.parametrize("truth", [None, "", float("nan")])
def test_nothing_equals_a_missing_truth(truth):
    assert not grade_math(rf"\boxed{{{truth}}}", truth)


COSTLY = [
    "9^{9^{9^{9}}}",
    "9**9**9**9",
    "1e999999999",
    "1e-999999999",
    "((99!)!)!",
    r"\binom{10^{12}}{10^{11}}",
    r"\pi^{\pi^{\pi^{\pi^{\pi}}}}",
    r"\exp(\exp(\exp(99)))",
    r"\sin(10^{9000})",
    r"\sqrt[10^{-900}]{2}",
    "(x+1)^{10^{9}}",
    "(" * 240 + "1" + ")" * 240,
    r"\{" * 120 + "1" + r"\}" * 120,
    "-" * 490 + "1",
    "+".join(["2999!/3^{9999}"] * 33),
    "+".join(["(x+i)!"] * 70),
    r"\pm1" * 120,
    "1=" * 240 + "1",
    "a " * 240 + "1",
    "1 a" * 160,
    "9" * 100_000,
]


@pytest.mark.parametrize("answer", COSTLY, ids=lambda answer: answer[:20])
def test_a_costly_answer_is_quickly_wrong_in_any_thread(answer):
    started = time.process_time()
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(grade_math, rf"\boxed{{{answer}}}", "81").result() is False
    assert time.process_time() - started < 2


@pytest.mark.parametrize("piece", ["{", r"\boxed{", r"\boxed ", "<think>", "</think>", "#", "Answer:", "answer ", " "])
def test_a_degenerate_response_takes_linear_time(piece):
    started = time.process_time()
    assert not grade_math(r"\boxed{" + piece * 200_000, "1")
    assert not grade_math(piece * 200_000, "1")
    assert time.process_time() - started < 2


PIECES = r"\frac \sqrt \pi \pm \cup \log \sin \text{ \{ \} \infty \approx \lfloor \rfloor \binom or cm 0 1 27 x i"


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(*[st.lists(st.sampled_from([*PIECES.split(), *"{}()[]|^_!%°.,=<≥+-*/ "]), max_size=8).map("".join)] * 2)
def test_any_text_gets_a_verdict(answer, truth):
    assert grade_math(f"#### {answer}", truth) in (True, False)


def test_ordinary_answers_import_no_maths_library_and_text_is_never_run():
    script = r"""
import sys
from verl_like.rewards import grade_math
assert grade_math("#### 1,200.50", "2401/2") and grade_math(r"\boxed{\frac{3}{8}}", 0.375)
assert not {"mpmath", "sympy", "numpy"} & set(sys.modules)

assert grade_math(r"#### \sqrt{4}", "2")
compiled = []
sys.addaudithook(lambda event, arguments: event in ("compile", "exec") and compiled.append(arguments))
assert not grade_math("#### len('ab')", "2") and not grade_math("#### (2).real", "2") and grade_math("#### 1+1", "2")
assert not compiled and "sympy" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_ordinary_answers_are_fast():
    started = time.process_time()
    assert sum(grade_math(f"Some working.\n#### {number}.5", "7/2") for number in range(2000)) == 1
    assert time.process_time() - started < 1
