"""Responses as JSON lines, with verl's field names."""

import json
from pathlib import Path

from verl_like.config.render import without
from verl_like.records import Group


def dump_groups(folder: str | None, step: int, groups: list[Group], secrets: list[str]) -> None:
    if folder is None:
        return
    path = Path(folder).expanduser() / f"{step}.jsonl"
    with path.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        for group in groups:
            for outcome in group.outcomes:
                row = {
                    "input": group.prompt.text,
                    "output": outcome.text,
                    "gts": group.prompt.truth,
                    "score": outcome.shaped_score,
                    "step": step,
                    "group": group.id,
                    "origin": group.prompt.origin,
                    "data_source": group.prompt.data_source,
                    "finish_reason": outcome.finish_reason,
                    "num_tokens": outcome.num_tokens,
                    "num_turns": outcome.num_turns,
                    "versions": [outcome.oldest_version, outcome.newest_version],
                    "length_penalty": outcome.length_penalty,
                    "reward_error": outcome.reward.error,
                }
                details = {name: value for name, value in outcome.reward.details.items() if name != "score"}
                row |= {f"reward_{name}" if name in row else name: value for name, value in details.items()}
                row = {
                    name: without(secrets, value) if isinstance(value, str) else value for name, value in row.items()
                }
                stream.write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
