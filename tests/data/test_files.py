import datasets
import pytest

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
    "semicolons.csv": 'prompt;answer\n"One, two; three?";007\n"Say\n""hi""";NA\n',
    "tabs.tsv": 'prompt\tanswer\nOne, two; three?\t007\n"Say\n""hi"""\tNA\n',
    "padded.csv": CSV.replace(",007", ", 007 "),
    "header_case.csv": CSV.replace("prompt,answer", " Prompt , ANSWER "),
    "title.csv": "Prompt\nSums, first draft, May\n\n" + CSV,
    "joined.csv": CSV.replace("007\n", "007\nprompt,answer\n"),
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
