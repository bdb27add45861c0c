"""Writes GSM8K (Cobbe et al. 2021) as train.parquet and test.parquet, in verl's rows."""

import argparse
from pathlib import Path

import datasets

# Small models hardly ever use the format unless they are shown it. Shown a number, they copy that.
REQUEST = "Solve it in a few short steps. End with a line that has #### and then the answer, like this:\n#### N"


def to_row(example: dict[str, str], index: int, split: str) -> dict[str, object]:
    _, marker, number = example["answer"].rpartition("####")
    if not marker:
        raise SystemExit(f"Row {index + 1} of {split} has no #### in its answer.")
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{example['question']}\n{REQUEST}"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": number.strip().replace(",", "")},
        "extra_info": {"split": split, "index": index, **example},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--source", help="a folder with train.jsonl and test.jsonl, instead of the hub")
    arguments = parser.parse_args()
    splits = datasets.load_dataset(*([arguments.source] if arguments.source else ["openai/gsm8k", "main"]))
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = [to_row(example, index, split) for index, example in enumerate(splits[split])]
        datasets.Dataset.from_list(rows).to_parquet(arguments.folder / f"{split}.parquet")
