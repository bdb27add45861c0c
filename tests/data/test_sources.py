import os
import re
from pathlib import Path

import datasets
import pytest

from verl_like.errors import DataError

SPLITS = {"main": ["train", "validation", "test"], "small": ["train", "validation"], "bare": ["train"]}


@pytest.fixture
def folder(write):
    """A data set laid out as on the hub. Each split's one answer names its config and itself."""
    card = "---\nconfigs:\n"
    for config, splits in SPLITS.items():
        card += f"- config_name: {config}\n  data_files:\n"
        for split in splits:
            card += f"  - split: {split}\n    path: {config}/{split}.parquet\n"
            write(f"owner/sums/{config}/{split}.parquet", [{"prompt": "q", "answer": f"{config} {split}"}])
    write("owner/sums/README.md", card + "---\n")


@pytest.mark.parametrize(
    ("entry", "key", "answer"),
    [
        ("owner/sums:main", "data.train_files", "main train"),
        ("owner/sums:main", "data.val_files", "main test"),
        ("owner/sums:small", "data.val_files", "small validation"),
        ("owner/sums:main@validation", "data.train_files", "main validation"),
    ],
)
def test_config_and_split_are_chosen_quietly(load, folder, capfd, entry, key, answer):
    [prompt] = load(entry, key=key)
    assert (prompt.truth, prompt.data_source, prompt.origin) == (answer, "sums", f"{entry} row 1")
    assert capfd.readouterr() == ("", "")
    assert not datasets.are_progress_bars_disabled()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("owner/sums:bare", "no split 'test' or 'validation'. The splits are: 'train'"),
        ("owner/sums:main@tset", "no split 'tset'.*Did you mean 'test'"),
        ("owner/sums:big", "'big' not found.*'main', 'small'"),
        ("owner/sums", "Config name is missing.*'main', 'small'"),
        ("generated:adition", "Did you mean 'addition'"),
        ("owner/sums/main/test.parquet@test", "is a file.*Remove '@test'"),
        ("", "empty entry"),
    ],
)
def test_a_wrong_name_lists_the_choices(load, folder, entry, message):
    with pytest.raises(DataError, match=message):
        load(entry, key="data.val_files")


def test_a_hub_name_goes_to_datasets(load, write, monkeypatch):
    def load_dataset(name, config, cache_dir):
        return {"test": datasets.Dataset.from_list([{"prompt": "q", "answer": f"{name} {config}"}])}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    [prompt] = load("openai/gsm8k-v1.5:main@test")
    assert (prompt.truth, prompt.data_source) == ("openai/gsm8k-v1.5 main", "gsm8k-v1.5")


def test_an_edited_folder_is_read_again(load, write):
    for answer in "ab":
        os.utime(write("sums/train.jsonl", [{"prompt": "q", "answer": answer}]), (0, 0))
        assert load("sums")[0].truth == answer


@pytest.mark.parametrize(
    ("entry", "nearest"),
    [("data/trian.jsonl", "train.jsonl"), ("data/train", "train.jsonl"), ("dta/train.jsonl", "data"), ("dat", "data")],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(load, write, entry, nearest):
    write("data/train.jsonl", [{"prompt": "q"}])
    with pytest.raises(DataError, match=f"data.train_files: file not found: .*{entry}. Did you mean '{nearest}'"):
        load(entry)


def test_home_folder_expands(load, write, monkeypatch):
    write("home/a.jsonl", [{"prompt": "q", "answer": "1"}])
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    assert load("~/a.jsonl")[0].truth == "1"


def test_no_files(load):
    with pytest.raises(DataError, match=r"data\.train_files is not set"):
        load()


def test_addition_is_right_fixed_and_disjoint(load):
    train, test = load("generated:addition@train"), load("generated:addition@test")
    assert (len(train), len(test), len({p.text for p in [*train, *test]})) == (710, 100, 810)
    for prompt in [*train, *test]:
        a, b = re.fullmatch(r"<user>What is ([1-9]\d) \+ ([1-9])\?<end><assistant>", prompt.text).groups()
        assert (prompt.truth, prompt.data_source) == (str(int(a) + int(b)), "addition")
    assert "What is 23 + 1?" in test[-1].text
