"""python -m verl_like.report RUN [RUN ...]"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from verl_like.config.render import hide_secrets
from verl_like.errors import RunError, command
from verl_like.tracking.report.history import History, read_history
from verl_like.tracking.report.page import METRICS, PAGE, RunNotes, flatten, read_notes, run_name, write_page


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser("python -m verl_like.report", description="Show a run, or compare several.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--output", "-o", type=Path, help="by default comparison.html, or one run's own report.html")
    arguments = parser.parse_args(argv)
    try:
        folders = list(map(_run_folder, arguments.runs))
        names = list(map(run_name, folders))
        names = names if len(set(names)) == len(names) else arguments.runs
        output = arguments.output or (folders[0] / PAGE if len(folders) == 1 else Path("comparison.html"))
        if output.suffix != ".html" or output.is_dir() or not output.parent.is_dir():
            raise RunError(f"Cannot write {output}: --output must name a file.html in a folder that exists.")
        if output.name == PAGE and output.with_name(METRICS).exists() and folders != [output.parent.resolve()]:
            raise RunError(f"{output} holds the only copy of that run's samples. Choose another --output.")
        write_page(output, [(name, _history(run), _notes(run)) for name, run in zip(names, folders, strict=True)])
    except (OSError, yaml.YAMLError) as error:
        raise RunError(str(error)) from error
    print(output)


def _run_folder(run: str) -> Path:
    if ((path := Path(run).expanduser().resolve()) / METRICS).is_file():
        return path
    if not path.exists():
        raise RunError(f"{run} does not exist.")
    near = [*path.parent.glob(METRICS), *path.glob(f"*/{METRICS}"), *path.glob(f"*/*/{METRICS}")]
    hint = f"Did you mean {near[0].parent}?" if near else "Name the run's trainer.default_local_dir."
    raise RunError(f"{run} is not a run's folder: it has no {METRICS}. {hint}")


def _history(folder: Path) -> History:
    if not (history := read_history(folder / METRICS)).last:
        raise RunError(f"{folder} has no finished step yet.")
    return history


def _notes(folder: Path) -> RunNotes:
    config_file = folder / "config.yaml"
    if (notes := read_notes(folder / PAGE)) or not config_file.exists():
        return notes or RunNotes()
    with config_file.open("rb") as stream:
        return RunNotes(flatten(hide_secrets(yaml.safe_load(stream))))


if __name__ == "__main__":
    sys.exit(main())
