import datetime
import decimal
import json

import pytest

from verl_like.errors import DataError
from verl_like.records import Prompt


def user(content):
    return {"role": "user", "content": content}


VERL_ROW = {
    "prompt": [user("Hi")],
    "data_source": "openai/gsm8k",
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "72"},
    "extra_info": {"index": 3},
}


def test_verl_rows_mix_with_files_of_other_schemas(load, write):
    prompts = load(
        write("verl.parquet", [VERL_ROW]),
        write("mine.jsonl", [{"prompt": "a", "answer": [1, "b"], "level": 2}, {"prompt": "b", "answer": {"x": 1}}]),
        write("sheet.csv", "prompt,answer,topic\nc,5,sums\n"),
    )
    first = prompts[0]
    assert first == Prompt(
        first.token_ids, "<user>Hi<end><assistant>", "72", "openai/gsm8k", {"ability": "math", "index": 3}, first.origin
    )
    assert [(p.truth, p.data_source, p.extra_info, p.origin) for p in prompts][1:] == [
        ([1, "b"], "mine", {"level": 2}, "mine.jsonl line 1"),
        ({"x": 1}, "mine", {}, "mine.jsonl line 2"),
        ("5", "sheet", {"topic": "sums"}, "sheet.csv line 2"),
    ]


def test_nested_values_may_be_json_text(load, write):
    flat = {name: value if isinstance(value, str) else json.dumps(value) for name, value in VERL_ROW.items()}
    [nested] = load(write("a.jsonl", [VERL_ROW]))
    assert list(load(write("a.jsonl", [flat]))) == [nested]


def test_columns_are_named_by_keys(load, write):
    file = write("a.jsonl", [{"q": "Hi", "gold": {"value": 7, "unit": "m"}, "answer": "other", "task": "sums"}])
    [prompt] = load(file, prompt_key="q", answer_key="gold.value", reward_fn_key="task")
    assert (prompt.text, prompt.truth, prompt.data_source) == ("<user>Hi<end><assistant>", "7", "sums")
    assert prompt.extra_info == {"gold": {"value": 7, "unit": "m"}, "answer": "other"}


def test_roles_may_differ_in_case_and_space(load, write):
    assert load(write("a.jsonl", [{"prompt": [{"role": " USER", "content": "q"}]}]))[0].messages == (user("q"),)


def test_extras_keep_their_types(load, write):
    at = datetime.datetime(2024, 5, 6, 7, 8, 9, 10)
    extras = {"at": at, "day": at.date(), "time": at.time(), "wait": datetime.timedelta(1, 2, 3)}
    extras |= {"price": decimal.Decimal("1.50"), "nested": {"files": [b"\xff\0"], "none": None, "flag": True}}
    assert repr(load(write("a.parquet", [{"prompt": "q", **extras}]))[0].extra_info) == repr(extras)


def test_own_extra_info_wins_over_other_columns(load, write):
    file = write("a.jsonl", [{"prompt": "q", "id": 1, "extra_info": {"id": 2}}])
    assert load(file)[0].extra_info == {"id": 2}


@pytest.mark.parametrize("truth", [72, "", ["a", "b"]])
def test_verl_truth_is_passed_as_stored(load, write, truth):
    assert load(write("a.parquet", [{**VERL_ROW, "reward_model": {"ground_truth": truth}}]))[0].truth == truth


def test_truth_is_none_without_an_answer_column(load, write):
    assert load(write("a.csv", "prompt\nq; r\n"))[0].truth is None


def test_text_that_only_resembles_json_is_text(load, write):
    assert '[{"a": 1}] Sort it' in load(write("a.jsonl", [{"prompt": '[{"a": 1}] Sort it'}]))[0].text


def test_text_parts_and_empty_image_columns_are_accepted(load, write):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert load(write("a.parquet", [{"prompt": [user(parts)], "images": []}]))[0].text == "<user>ab<end><assistant>"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": None}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [user("")]}, "message is empty"),
        ({"prompt": 5}, "text or a list of messages"),
        ({"prompt": [{"from": "human", "value": "q"}]}, "needs a 'role'"),
        ({"prompt": '[{"from": "human", "value": "q"}]'}, "needs a 'role'"),
        ({"prompt": '[{"Role": "user", "Content": "q"}]'}, "needs a 'role'"),
        ({"prompt": [{"role": "usr", "content": "q"}]}, "unknown role 'usr'.*Did you mean 'user'"),
        ({"prompt": [{"role": "system", "content": "q"}]}, "no message with the role 'user'"),
        ({"prompt": [user("q"), {"role": "assistant", "content": "1"}]}, "ends with an assistant message"),
        ({"prompt": str([user("q")])}, "looks like messages but is not JSON"),
        ({"prompt": [user([{"type": "image", "image": "a.png"}])]}, "Write <image> where"),
        ({"images": ["a.png"]}, "image not found"),
        ({"answer": None}, "answer .* is empty"),
        ({"answer": ""}, "answer .* is empty"),
        ({"answer": float("nan")}, "answer .* is empty"),
        ({"extra_info": "note"}, "'extra_info' must be an object"),
    ],
)
def test_bad_rows_are_refused_with_file_and_line(load, write, change, message):
    good = {"prompt": "q", "answer": "1"}
    with pytest.raises(DataError, match=f"^a.jsonl line 2: .*{message}"):
        load(write("a.jsonl", [good, good | change]))


@pytest.mark.parametrize("line", [1, 2])
def test_one_row_may_not_lack_the_answer(load, write, line):
    rows = [{"prompt": "q", "answer": "1"}, {"prompt": "q", "answer": "1"}]
    del rows[line - 1]["answer"]
    with pytest.raises(DataError, match=f"^a.jsonl line {line}: the row has no answer"):
        load(write("a.jsonl", rows))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_key": "promt"}, r"no column 'promt'.*'prompt', 'solution'.*mean 'prompt'.*data.prompt_key"),
        ({"answer_key": "solutions"}, r"no column 'solutions'.*mean 'solution'.*data.answer_key"),
        ({"answer_key": "solution.valeu"}, r"no field 'solution.valeu'.*mean 'value'"),
    ],
)
def test_a_missing_column_lists_the_columns(load, write, settings, message):
    with pytest.raises(DataError, match=message):
        load(write("a.parquet", [{"prompt": "q", "solution": {"value": 1}}]), **settings)


def test_template_fills_known_fields_once(load, write):
    file = write("a.jsonl", [{"prompt": "Is {topic} big?", "topic": "{prompt}", "answer": "yes"}])
    [prompt] = load(file, prompt_template=r"{topic}: {prompt} \boxed{} \boxed{answer} {other}")
    assert prompt.text == r"<user>{prompt}: Is {topic} big? \boxed{} \boxed{answer} {other}<end><assistant>"


def test_template_rewrites_only_the_last_user_message(load, write):
    file = write("a.jsonl", [{"chat": [user("a"), {"role": "assistant", "content": "b"}, user("c")]}])
    [prompt] = load(file, prompt_key="chat", prompt_template="{prompt}{chat}!")
    assert prompt.text == "<user>a<end><assistant>b<end><user>cc!<end><assistant>"


@pytest.mark.parametrize(
    ("template", "second_row", "message"),
    [
        ("Solve {promt}", {"hint": "h"}, "uses no field.*Did you mean 'prompt'"),
        ("{prompt} {hint}", {}, "line 2: the row has no column 'hint'"),
        ("{prompt} {hint}", {"hint": None}, "line 2: 'hint' is null"),
    ],
)
def test_template_faults(load, write, template, second_row, message):
    with pytest.raises(DataError, match=message):
        load(write("a.jsonl", [{"prompt": "q", "hint": "h"}, {"prompt": "q", **second_row}]), prompt_template=template)


def test_system_prompt_is_for_rows_without_one(load, write):
    file = write("a.jsonl", [{"prompt": "q"}, {"prompt": [{"role": "system", "content": "Own"}, user("q")]}])
    assert [p.text for p in load(file, system_prompt="Brief")] == [
        "<system>Brief<end><user>q<end><assistant>",
        "<system>Own<end><user>q<end><assistant>",
    ]
