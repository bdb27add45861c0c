import json
import os

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.rewards.pools import make_pool
from verl_like.data import cache
from verl_like.data.files import MAX_ROW_CHARACTERS
from verl_like.errors import DataError

ROWS = [{"prompt": "One, two; three?", "answer": "007"}, {"prompt": 'Say\n"hi"', "answer": "NA"}]
CSV = 'prompt,answer\n"One, two; three?",007\n"Say\n""hi""",NA\n'
JSONL = '{"prompt": "One, two; three?", "answer": "007"}\n{"prompt": "Say\\n\\"hi\\"", "answer": "NA"}\n'
SAVED_FORMS = {
    "rows.parquet": ROWS,
    "array.json": ROWS,
    "lines.json": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "clean.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank_rows.csv": "\n" + CSV.replace("007\n", "007\n\n,\n"),
    "blank_rows.parquet": [ROWS[0], {"prompt": None, "answer": None}, ROWS[1], {"prompt": "", "answer": " "}],
    "blank_nested.json": [{"prompt": [], "reward_model": {"ground_truth": None}}, *ROWS, {"prompt": None}],
    "blank_rows.jsonl": "{}\n" + JSONL + '{"prompt": NaN, "answer": null}\n',
    "semicolons.csv": 'prompt;answer\n"One, two; three?";007\n"Say\n""hi""";NA\n',
    "tabs.tsv": 'prompt\tanswer\nOne, two; three?\t007\n"Say\n""hi"""\tNA\n',
    "padded.csv": CSV.replace(",007", ", 007 "),
    "header_case.csv": CSV.replace("prompt,answer", " Prompt , ANSWER "),
    "title.csv": "Prompt\nSums, first draft, May\n\n" + CSV,
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
    "joined_from_excel.csv": "\ufeff" + CSV.replace("007\n", "007\n\ufeffPrompt,Answer\n"),
    "joined_from_windows.jsonl": "\ufeff" + JSONL.replace("}\n{", "}\n\ufeff{"),
    "marked_name.parquet": [{"\ufeffanswer": row["answer"], "prompt": row["prompt"]} for row in ROWS],
    "one_message.json": [row | {"prompt": json.dumps({"role": "user", "content": row["prompt"]})} for row in ROWS],
    "encoded_twice.json": [
        row | {"prompt": json.dumps(json.dumps([{"role": "user", "content": row["prompt"]}]))} for row in ROWS
    ],
    "pandas_index.csv": ',prompt,answer\n0,"One, two; three?",007\n1,"Say\n""hi""",NA\n',
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_every_saved_form_gives_the_same_rows(load, write, name):
    assert [(p.text, p.truth, p.extra_info) for p in load(write(name, SAVED_FORMS[name]))] == [
        (f"<user>{row['prompt']}<end><assistant>", row["answer"], {}) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("rows.parquet", ["row 1", "row 2"]),
        ("array.json", ["row 1", "row 2"]),
        ("windows.jsonl", ["line 1", "line 3"]),
        ("title.csv", ["line 5", "line 6"]),
        ("blank_rows.csv", ["line 3", "line 6"]),
    ],
)
def test_origin_is_the_place_in_the_file(load, write, name, places):
    assert [p.origin for p in load(write(name, SAVED_FORMS[name]))] == [f"{name} {place}" for place in places]


def test_csv_answers_keep_their_spelling(load, write):
    answers = ["007", "1.50", "NA", "null", "2024-01-01", "123456789012345678901234567890", "72", "1e3"]
    prompts = load(write("a.csv", "prompt,answer\n" + "".join(f"q,{answer}\n" for answer in answers)))
    assert [p.truth for p in prompts] == answers


def test_json_answers_keep_their_spelling_among_other_types(load, write):
    answers = ["72", "1.50", '"007"', '"2024-01-01"', "123456789012345678901234567890", "1e3", "0"]
    prompts = load(write("a.jsonl", "".join(f'{{"prompt": "q", "answer": {a}, "weight": 0.50}}\n' for a in answers)))
    assert [p.truth for p in prompts] == [answer.strip('"') for answer in answers]
    assert repr(prompts[0].extra_info) == "{'weight': 0.5}"
    assert type(prompts[0].extra_info["weight"]) is float


def test_single_precision_answers_are_the_numbers_that_were_saved(load, write):
    pq.write_table(pa.table({"prompt": ["q"] * 3, "answer": pa.array([0.1, 0, 1234.56], pa.float32())}), "a.parquet")
    assert [p.truth for p in load("a.parquet")] == ["0.1", "0.0", "1234.56"]


@pytest.mark.parametrize("answer", ["12,5", "0,125", "1.234,5", "1\xa0234,5", "(4)", "4-"])
def test_the_first_number_that_the_grader_would_misread_is_named(load, write, caplog, answer):
    prompts = load(write("a.csv", f"prompt;answer\nq;1,234\nq;(1,2)\nq;-1.5\nq;{answer}\nq;7,5\n"))
    with make_pool() as pool:
        pool.check(prompts)
    [warning] = caplog.messages
    assert warning.startswith(f"a.csv line 5: the truth {answer!r} is graded as written")


def test_total_is_a_prompt_before_the_last_row(load, write):
    assert len(load(write("a.csv", "prompt,answer\nTotal,Summe\nq,1\n"))) == 2


@pytest.mark.parametrize(("name", "start"), [("a.csv", "prompt\n"), ("a.jsonl", '{"prompt": "q"}\n')])
def test_an_endless_line_is_refused_without_being_read(load, write, name, start, monkeypatch):
    monkeypatch.setattr(cache, "digest", lambda _: pytest.fail("the whole file was hashed"))
    os.truncate(write(name, start), 100 * MAX_ROW_CHARACTERS)  # a hole, which takes no room
    with pytest.raises(DataError, match=f"^{name} line 2: the row is over the limit of 134,217,728 characters"):
        load(name)


def test_csv_cells_may_be_long(load, write):
    assert load(write("a.csv", f"prompt,answer\nq,{'x' * 200_000}\n"))[0].truth == "x" * 200_000


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no JSON columns")
def test_json_columns_written_by_datasets_are_decoded(load, write):
    features = datasets.Features({"prompt": datasets.List(datasets.Json()), "answer": {"value": datasets.Json()}})
    rows = [{"prompt": [{"role": "user", "content": "q"}], "answer": {"value": value}} for value in ([1, 2], {"a": 1})]
    datasets.Dataset.from_list(rows, features=features).to_parquet("a.parquet")
    assert [p.truth for p in load("a.parquet")] == [row["answer"] for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "q",\n', r"a.jsonl line 4: broken JSON"),
        ("a.json", '[\n{"prompt": "q"},\n{"prompt" "q"}]', r"a.json line 3: broken JSON"),
        ("a.jsonl", JSONL + '"text"\n', r"line 3: a row must be an object"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', r"line 1: .*surrogate"),
        ("a.jsonl", "\n", r"data.train_files: a.jsonl has no rows"),
        pytest.param("a.jsonl", '{"prompt": ' + "[" * 100_000, r"line 1: .*too deep", id="deep"),
        ("a.csv", CSV + "Total:,7\n\n", r"a.csv line 5: .*line of totals"),
        ("a.csv", "", r"a.csv has no rows"),
        ("a.csv", "prompt,answer\n", r"a.csv has no rows"),
        ("a.csv", CSV + "One, two,3\n", r"a.csv line 5: 3 cells.*has 2.*double quotes"),
        ("a.csv", 'prompt,answer\nq,"1\nr,2\n', r"a.csv line 2: broken CSV"),
        ("a.csv", "prompt,answer,answer\nq,1,2\n", r"two columns are named 'answer'"),
        ("a.csv", "question;answer\nq;1\n", r"no column 'prompt'.*'question', 'answer'"),
        ("a.csv", CSV.encode("utf-16"), r"a.csv is not UTF-8"),
        ("a.parquet", "prompt,answer\n", r"a.parquet cannot be read as parquet"),
        ("a.xlsx", "", r"unknown file type"),
    ],
)
def test_broken_files_are_refused_with_the_cause(load, write, name, content, message):
    with pytest.raises(DataError, match=message):
        load(write(name, content))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,answer\n1+1,2\nanswer,prompt\n4,2+2\n", "lines 1 and 3 both look like the header"),
        ("Prompt, answer pairs\nprompt,answer\n1+1,2\n", "lines 1 and 2 both look like the header"),
        ("prompt,Answer,ANSWER\n1+1,2,3\n", "line 2: the columns 'Answer' and 'ANSWER' could both be"),
    ],
)
def test_an_ambiguous_header_is_refused(load, write, text, message):
    with pytest.raises(DataError, match=message):
        load(write("rows.csv", text))


def test_a_prompt_that_is_other_json_stays_text(load, write):
    texts = ['{"role": "admin", "name": "Al"}', '{"role": "x"} Who is it?']
    prompts = load(write("rows.jsonl", [{"prompt": text, "answer": "1"} for text in texts]))
    assert [prompt.messages[0]["content"] for prompt in prompts] == texts
