"""python -m verl_like.export CHECKPOINT OUT [--merge-lora] [model.key=value ...]"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from verl_like.errors import command
from verl_like.garbage import uncollected


def export_checkpoint(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], *overrides: str, merge_lora: bool = False
) -> float:
    """Writes a Hugging Face folder, and returns the relative error of its logits against the learner's.

    `checkpoint` is a `global_step_N` folder or a run's folder, on a disk or at an fsspec URL. It knows its model, so
    `overrides` are only for what has changed, such as `model.path=...`. Failures raise `verl_like.errors.RunError`.
    """
    with uncollected():  # PyTorch takes seconds to import
        from verl_like.controller.exporter import write_checked

    return write_checked(str(checkpoint), str(out), overrides, merge_lora)


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m verl_like.export",
        description="Write a checkpoint as a Hugging Face folder, and check its logits against the learner's.",
    )
    parser.add_argument("checkpoint", help="a global_step_N folder, or a run's folder for its newest; may be a URL")
    parser.add_argument("out", help="a new or empty folder")
    parser.add_argument("overrides", nargs="*", default=[], metavar="model.key=value", help="such as a moved path")
    parser.add_argument("--merge-lora", action="store_true", help="write a whole model, and not an adapter")
    given = parser.parse_intermixed_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gap = export_checkpoint(given.checkpoint, given.out, *given.overrides, merge_lora=given.merge_lora)
    print(f"Wrote {given.out}. Its logits match the learner's, with a relative error of {gap:.1e}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the half-written folder is removed
    sys.exit(main())
