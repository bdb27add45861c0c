"""Scores the policy on held-out prompts."""

import asyncio
import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from verl_like.config.schema import Config
from verl_like.controller.metrics import Metrics, spread
from verl_like.controller.tasks import cancel_all, wait_for_any
from verl_like.controller.workers import Workers
from verl_like.data.prompts import PromptSet
from verl_like.records import NUM_SHOWN_GROUPS, Group, Outcome
from verl_like.rewards.builtin import NO_ANSWER
from verl_like.rewards.maths.compare import same_answer
from verl_like.rollout.episodes import GroupTask

PROMPTS_AT_ONCE = 2048


async def generate_validation(prompts: PromptSet, workers: Workers, config: Config) -> list[Group]:
    trainer = config.trainer
    groups: list[Group] = []
    num_with_text = math.inf if trainer.validation_data_dir else max(trainer.log_val_generations, NUM_SHOWN_GROUPS)
    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        tasks = [
            GroupTask(row, prompts[row], True, row < num_with_text)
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
    # Workers send a prompt back without its images.
    return [dataclasses.replace(group, prompt=prompts[group.id]) for group in sorted(groups, key=lambda g: g.id)]


def validation_metrics(groups: list[Group]) -> Metrics:
    by_source = defaultdict(list)
    for group in groups:
        by_source[group.prompt.data_source].append(group)
    metrics = {name: value for source, own in by_source.items() for name, value in _of_source(source, own).items()}
    turns = [outcome.num_turns for group in groups for outcome in group.outcomes]
    return metrics | (spread("val-aux/num_turns", turns) if max(turns, default=2) > 2 else {})


def core_score(metrics: Mapping[str, float]) -> float | None:
    """The mean over data sources of the main validation metric, if `metrics` has any."""
    scores = [value for name, value in metrics.items() if re.fullmatch(r"(?s)val-core/.*/mean@\d+", name)]
    return sum(scores) / len(scores) if scores else None


def _of_source(source: str, groups: list[Group]) -> Metrics:
    rows = [group.outcomes for group in groups]
    fields = [[_numeric_fields(outcome) for outcome in row] for row in rows]
    names = dict.fromkeys(["reward", *(name for row in fields for values in row for name in values)])
    errors = np.array([[outcome.reward.error is not None for outcome in row] for row in rows])
    n, core = len(rows[0]), "acc" if "acc" in names else "reward"

    metrics = {f"val-aux/{source}/errors/mean@{n}": float(errors.mean())}
    for name in names:
        table = np.array([[values.get(name, np.nan) for values in row] for row in fields], dtype=float)
        # A failed reward stays in the denominator, and must not count for more than a wrong answer.
        table[np.isnan(table) & (errors | (name == core))] = np.nanmin(table, initial=0.0)
        prefix = f"{'val-core' if name == core else 'val-aux'}/{source}/{name}"
        metrics[f"{prefix}/mean@{n}"] = float(np.nanmean(table))
        if name == core:
            metrics |= _statistics(f"{source}/{name}", table, groups)
    return metrics


def _statistics(name: str, table: NDArray[np.float64], groups: list[Group]) -> Metrics:
    """`table` has a row for each group. As in verl, only what uses all of a row is a core metric."""
    n, metrics = table.shape[1], {}
    by_row = {f"best@{k}": _best_of(table, k) for k in range(2, n + 1) if k.bit_count() == 1 or k == n}
    if n > 1 and any("pred" in outcome.reward.details for group in groups for outcome in group.outcomes):
        by_row[f"maj@{n}"] = np.array([_majority(g.outcomes, row) for g, row in zip(groups, table, strict=True)])
    for statistic, values in by_row.items():
        section = "val-core" if statistic.endswith(f"@{n}") else "val-aux"
        metrics[f"{section}/{name}/{statistic}/mean"] = float(values.mean())
    seen: dict[object, int] = {}
    prompt_ids = [seen.setdefault(_task_of(group), len(seen)) for group in groups]
    for statistic, values in ({f"mean@{n}": table.mean(axis=1)} | by_row).items() if len(seen) > 1 else ():
        metrics[f"val-aux/{name}/{statistic}/stderr"] = _standard_error(values, prompt_ids)
    return metrics


def _task_of(group: Group) -> object:
    """An environment can make another game of each row, whatever its prompt."""
    if any(outcome.num_environment_tokens for outcome in group.outcomes):
        return group.id
    return group.prompt.text, repr(group.prompt.truth), group.prompt.images


def _numeric_fields(outcome: Outcome) -> dict[str, float]:
    fields = outcome.reward.details | {"reward": outcome.shaped_score}
    numeric = {name: value for name, value in fields.items() if isinstance(value, int | float) and name != "pred"}
    return numeric | {"response_length": outcome.response_length}


def _best_of(table: NDArray[np.float64], k: int) -> NDArray[np.float64]:
    """For each row, the mean over all choices of `k` values of their largest. For 0s and 1s, the unbiased pass@k."""
    n = table.shape[1]
    return np.sort(table) @ np.array([math.comb(num_lower, k - 1) / math.comb(n, k) for num_lower in range(n)])


def _majority(row: tuple[Outcome, ...], values: NDArray[np.float64]) -> float:
    """The mean value of the responses with the commonest answer. That is also what a tie broken at random gives."""
    voters: dict[str, list[int]] = {}
    for index, outcome in enumerate(row):
        if (answer := outcome.reward.details.get("pred")) not in (None, NO_ANSWER):
            text = str(answer)
            text = text if text in voters else next((known for known in voters if same_answer(text, known)), text)
            voters.setdefault(text, []).append(index)
    most = max(map(len, voters.values()), default=0)
    winners = [index for indices in voters.values() if len(indices) == most for index in indices]
    return float(values[winners or slice(None)].mean())


def _standard_error(values: NDArray[np.float64], prompt_ids: list[int]) -> float:
    """Of the mean. Rows that repeat a prompt, as small benchmarks' files often do, count as one draw."""
    residuals = np.bincount(prompt_ids, values - values.mean())
    return math.sqrt(np.square(residuals).sum() * len(residuals) / (len(residuals) - 1)) / len(values)
