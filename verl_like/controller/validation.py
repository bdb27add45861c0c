"""Scores the policy on held-out prompts."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from verl_like.config.schema import Config
from verl_like.controller.metrics import Metrics, spread
from verl_like.controller.tasks import cancel_all, wait_for_any
from verl_like.controller.workers import Workers
from verl_like.data.prompts import PromptSet
from verl_like.records import Group, Outcome
from verl_like.rollout.episodes import GroupTask

PROMPTS_AT_ONCE = 2048


async def generate_validation(prompts: PromptSet, workers: Workers, config: Config) -> list[Group]:
    trainer = config.trainer
    groups: list[Group] = []
    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        tasks = [
            GroupTask(row, prompts[row], True, bool(trainer.validation_data_dir) or row < trainer.log_val_generations)
            for row in range(start, min(start + PROMPTS_AT_ONCE, len(prompts)))
        ]
        running = {asyncio.create_task(workers.run_group(task), name=task.prompt.origin) for task in tasks}
        try:
            while running:
                done = await wait_for_any(running, trainer.stall_timeout_s)
                groups += [task.result() for task in done]
                running -= done
        finally:
            await cancel_all(running)
    return sorted(groups, key=lambda group: group.id)


def validation_metrics(groups: list[Group]) -> Metrics:
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.prompt.data_source].append(group.outcomes)
    metrics = {name: value for source, rows in by_source.items() for name, value in _of_source(source, rows).items()}
    turns = [outcome.num_turns for group in groups for outcome in group.outcomes]
    return metrics | (spread("val-aux/num_turns", turns) if max(turns, default=2) > 2 else {})


def core_score(metrics: Mapping[str, float]) -> float | None:
    """The mean over data sources of the main validation metric, if `metrics` has any."""
    scores = [value for name, value in metrics.items() if name.startswith("val-core/") and "/mean@" in name]
    return sum(scores) / len(scores) if scores else None


def _of_source(source: str, rows: list[tuple[Outcome, ...]]) -> Metrics:
    fields = [[_numeric_fields(outcome) for outcome in row] for row in rows]
    names = dict.fromkeys(["reward", *(name for row in fields for values in row for name in values)])
    errors = np.array([[outcome.reward.error is not None for outcome in row] for row in rows])
    n, core = len(rows[0]), "acc" if "acc" in names else "reward"
    has_votes = any("pred" in outcome.reward.details for row in rows for outcome in row)

    metrics = {f"val-aux/{source}/errors/mean@{n}": float(errors.mean())}
    for name in names:
        table = np.array([[values.get(name, np.nan) for values in row] for row in fields], dtype=float)
        # A failed reward stays in the denominator, and must not count for more than a wrong answer.
        table[np.isnan(table) & (errors | (name == core))] = np.nanmin(table, initial=0.0)
        prefix = f"{'val-core' if name == core else 'val-aux'}/{source}/{name}"
        metrics[f"{prefix}/mean@{n}"] = float(np.nanmean(table))
        if n > 1 and name == core:
            metrics[f"{prefix}/best@{n}/mean"] = float(table.max(axis=1).mean())
            if has_votes:
                metrics[f"{prefix}/maj@{n}/mean"] = float(table[range(len(rows)), list(map(_majority, rows))].mean())
    return metrics


def _numeric_fields(outcome: Outcome) -> dict[str, float]:
    fields = outcome.reward.details | {"reward": outcome.shaped_score}
    numeric = {name: value for name, value in fields.items() if isinstance(value, int | float) and name != "pred"}
    return numeric | {"response_length": outcome.response_length}


def _majority(row: tuple[Outcome, ...]) -> int:
    """A response that gives the commonest answer. Those without an answer do not vote."""
    answers = [outcome.reward.details.get("pred") for outcome in row]
    votes = Counter(repr(answer) for answer in answers if answer is not None)
    return max(range(len(row)), key=lambda index: votes[repr(answers[index])])
