import os

import datasets
import pytest

from tests.tiny import CHAT_TEMPLATE, make_tokenizer
from verl_like.data import cache, prompts
from verl_like.errors import DataError

ROWS = [{"prompt": "q" * (1 + i % 7), "answer": str(i), "file": b"\xff"} for i in range(20)]


@pytest.fixture(autouse=True)
def folder(write, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_ROWS", 10)
    monkeypatch.setenv("VERL_LIKE_CACHE", str(tmp_path / "cache"))
    write("a.parquet", ROWS)
    return tmp_path / "cache"


def contents(loaded):
    numbers = {name: value for name, value in vars(loaded).items() if not name.startswith("_")}
    return [(prompt, prompt.messages) for prompt in loaded], numbers


def test_the_second_time_gives_the_same_without_reading_rows(load, monkeypatch):
    settings = {"max_prompt_length": 8, "filter_overlong_prompts": True}
    first = load("a.parquet", **settings)
    monkeypatch.delattr(prompts, "read_examples")
    second = load("a.parquet", **settings, seed=1, train_batch_size=2, max_response_length=9)
    assert contents(second) == contents(first) and second.num_dropped == 5


def test_an_edit_of_the_same_size_and_date_is_seen(load, write):
    for answer in "12":
        os.utime(write("a.jsonl", [{"prompt": "q", "answer": answer}] * 10), (0, 0))
        assert load("a.jsonl")[9].truth == answer


def test_a_file_that_is_edited_while_it_is_read_is_not_kept(load, write, folder):
    tokenizer = make_tokenizer()
    render = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda *chats, **options: write("a.parquet", ROWS[1:]) and render(*chats, **options)
    load("a.parquet", tokenizer=tokenizer)
    assert not folder.exists()


def test_whatever_changes_the_prompts_changes_the_entry(load, write):
    larger = make_tokenizer()
    larger.add_tokens(["qq"])
    changes = [
        {},
        {"tokenizer": larger},
        {"tokenizer": make_tokenizer("!" + CHAT_TEMPLATE)},
        {"apply_chat_template_kwargs": {"chat_template": "?" + CHAT_TEMPLATE}},
        {"system_prompt": "s"},
        {"prompt_template": "{prompt}!"},
        {"answer_key": "prompt"},
        {"max_prompt_length": 8, "truncation": "left"},
        {"max_prompt_length": 8, "truncation": "right"},
        {"max_samples": 5},
        {"max_samples": 5, "seed": 1},
        {"max_samples": 5, "shuffle": False},
    ]
    assert len({load("a.parquet", **change).fingerprint for change in changes}) == len(changes)
    assert load(write("b.parquet", ROWS))[0].data_source == "b"
    with pytest.raises(DataError, match=r"a\.parquet row 6: the prompt has 9 tokens"):
        load("a.parquet", max_prompt_length=8)


def test_a_hub_data_set_is_kept_by_its_files(load, monkeypatch, folder):
    for name in ("old", "new"):
        datasets.Dataset.from_list([{"prompt": "q", "answer": name}] * 10).save_to_disk(name)
    for name in ("old", "new", "old"):
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, n=name, **__: {"train": datasets.load_from_disk(n)})
        assert load("owner/name")[0].truth == name
    assert len(list(folder.iterdir())) == 2


def test_small_sets_and_templates_with_a_date_are_not_kept(load, write, folder):
    load(write("b.parquet", ROWS[:9]))
    load("a.parquet", tokenizer=make_tokenizer("{{ strftime_now('%d') }}" + CHAT_TEMPLATE))
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:200], lambda data: data[:-1], lambda data: data.replace(b'["19"', b'["91"')],
)
def test_a_damaged_entry_is_made_again(load, folder, damage):
    expected = contents(load("a.parquet"))
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    assert damage(whole) != whole
    entry.write_bytes(damage(whole))
    assert contents(load("a.parquet")) == expected and entry.read_bytes() == whole


def test_a_folder_that_cannot_be_written_only_warns(load, monkeypatch, caplog):
    monkeypatch.setenv("VERL_LIKE_CACHE", "a.parquet/cache")
    assert len(load("a.parquet")) == 20
    assert "not kept for the next run" in caplog.text


def test_the_entries_used_longest_ago_go(load, folder):
    load("a.parquet")
    [used] = folder.iterdir()
    os.utime(used, (0, 0))
    for age in range(1, 8):
        (folder / f"{age}.prompts").touch()
        os.utime(folder / f"{age}.prompts", (age, age))
    load("a.parquet")
    load("a.parquet", system_prompt="s")
    assert used.exists() and not (folder / "1.prompts").exists() and len(list(folder.iterdir())) == 8
