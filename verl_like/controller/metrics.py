"""A step's metrics, under verl's names."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from verl_like.algorithms.advantages import Advantages, GroupReturns
from verl_like.algorithms.aggregation import BatchSize
from verl_like.config.schema.actor import ActorConfig
from verl_like.config.schema.data import DataConfig
from verl_like.learner.reports import Correction, PolicyStats, UpdateReport
from verl_like.records import Group

Metrics = dict[str, float]
FRESH_GAP = "training/rollout_logprobs_diff_mean"


class Stopwatch:
    """`with timed("gen"):` adds to `timing_s/gen`."""

    def __init__(self) -> None:
        self.metrics: Metrics = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        clock = asyncio.get_running_loop().time
        started = clock()
        yield
        self.metrics[f"timing_s/{phase}"] += clock() - started


def of_rewards(groups: list[Group], returns: list[GroupReturns], advantages: Advantages) -> Metrics:
    outcomes = [outcome for group in groups for outcome in group.scored]
    episodes = [episode for group in returns for episode in group.episodes]
    offsets, scales = np.array([(advantage.offset, advantage.scale) for row in advantages for advantage in row]).T
    means, lowest, highest = offsets + scales * np.array([(e.mean, e.lowest, e.highest) for e in episodes]).T
    lengths = np.array([episode.num_tokens for episode in episodes])
    fields = defaultdict(list)
    for name, value in (item for outcome in outcomes for item in outcome.reward.details.items()):
        if isinstance(value, int | float):
            fields[name].append(value)
    return {
        **spread("critic/score", [outcome.shaped_score or 0.0 for outcome in outcomes]),
        **spread("critic/rewards", [episode.reward for episode in episodes]),
        "critic/advantages/mean": float(means @ lengths / max(lengths.sum(), 1)),
        "critic/advantages/max": float(highest.max()),
        "critic/advantages/min": float(lowest.min()),
        **{f"reward/{name}/mean": float(np.mean(values)) for name, values in fields.items()},
        "train/uniform_groups": sum(group.is_uniform for group in groups),
    }


def of_lengths(groups: list[Group], data: DataConfig) -> Metrics:
    outcomes = [outcome for group in groups for outcome in group.scored]
    responses = [outcome.response_length for outcome in outcomes]
    is_cut = [o.response_length >= data.max_response_length or o.finish_reason == "length" for o in outcomes]
    prompts = [len(group.prompt.token_ids) for group in groups for _ in group.scored]
    return {
        **spread("response_length", responses),
        "response_length/clip_ratio": sum(is_cut) / len(responses),
        **spread("num_turns", [outcome.num_turns for outcome in outcomes]),
        **spread("prompt_length", prompts),
        "prompt_length/clip_ratio": prompts.count(data.max_prompt_length) / len(prompts),
        "perf/total_num_tokens": sum(responses) + sum(prompts),
    }


def of_policy(stats: PolicyStats, is_comparable: bool) -> Metrics:
    """`is_comparable` says whether the engine's log-probs are of the distribution that the learner computes."""
    if not (count := stats.num_tokens):
        return {}
    if not is_comparable:
        return {"actor/entropy": stats.entropy / count}
    variance = (stats.prob_gap_squared - stats.prob_gap**2 / count) / max(count - 1, 1)
    return {
        "actor/entropy": stats.entropy / count,
        "rollout_corr/kl": -stats.log_ratio / count,
        "rollout_corr/k3_kl": stats.k3 / count,
        "training/rollout_probs_diff_mean": stats.prob_gap / count,
        "training/rollout_probs_diff_max": stats.max_prob_gap,
        "training/rollout_probs_diff_std": max(variance, 0) ** 0.5,
    } | ({FRESH_GAP: stats.fresh_logprob_gap / stats.num_fresh_tokens} if stats.num_fresh_tokens else {})


def of_corrections(corrections: list[Correction], num_tokens: int) -> Metrics:
    if not corrections:
        return {}
    num_kept, weight_sum, num_weights = map(sum, zip(*corrections, strict=True))
    return {
        "rollout_corr/rollout_is_mean": weight_sum / num_weights,
        "rollout_corr/rollout_rs_masked_fraction": 1 - num_kept / num_tokens,
    }


def of_staleness(groups: list[Group], version: int) -> Metrics:
    """A response's lag is that of its oldest token."""
    lags = [[version - outcome.oldest_version for outcome in group.scored] for group in groups]
    spans = [max(outcome.newest_version - outcome.oldest_version for outcome in group.scored) for group in groups]
    flat = [lag for row in lags for lag in row]
    return {
        "fully_async/lag/mean": sum(flat) / len(flat),
        "fully_async/lag/max": max(flat),
        "fully_async/count/stale_samples_processed": sum(map(any, lags)),
        "fully_async/count/stale_trajectory_processed": sum(map(bool, flat)),
        "fully_async/count/current_param_version": version,
        "fully_async/partial/total_partial_num": sum(map(bool, spans)),
        "fully_async/partial/partial_ratio": sum(map(bool, spans)) / len(spans),
        "fully_async/partial/max_partial_span": max(spans),
    }


def over_fetches(parts: list[Metrics]) -> Metrics:
    def combine(name: str, values: list[float]) -> float:
        if name.endswith(("/max", "_max", "/min")):
            return min(values) if name.endswith("min") else max(values)
        return sum(values) if name == "train/uniform_groups" else sum(values) / len(values)

    names = dict.fromkeys(name for part in parts for name in part)
    return {name: combine(name, [part[name] for part in parts if name in part]) for name in names}


def of_updates(reports: list[UpdateReport], sizes: list[BatchSize], actor: ActorConfig) -> Metrics:
    """Means over the step's updates."""

    def mean(name: str, denominators: Sequence[int] | int = 1) -> float:
        return float(np.mean(np.array([report.sums.get(name, 0.0) for report in reports]) / denominators))

    all_tokens = [max(size.num_tokens, 1) for size in sizes]
    metrics = {
        "actor/pg_loss": mean("pg_loss"),
        "actor/pg_clipfrac": mean("pg_clipfrac", all_tokens),
        "actor/pg_clipfrac_lower": mean("pg_clipfrac_lower", all_tokens),
        "actor/ppo_kl": mean("ppo_kl", [max(report.num_tokens, 1) for report in reports]),
        "actor/grad_norm": float(np.mean([report.grad_norm for report in reports])),
        "actor/skipped_token_ratio": 1 - sum(report.num_tokens for report in reports) / sum(all_tokens),
    }
    if actor.has_kl_term:
        metrics |= {"actor/kl_loss": mean("kl_loss"), "actor/kl_coef": actor.kl_loss_coef}
    return metrics


def of_speed(metrics: Metrics, num_devices: int) -> Metrics:
    seconds = metrics["timing_s/step"]
    return {"perf/time_per_step": seconds, "perf/throughput": metrics["perf/total_num_tokens"] / seconds / num_devices}


def spread(name: str, values: Sequence[float]) -> Metrics:
    return {f"{name}/mean": float(np.mean(values)), f"{name}/max": max(values), f"{name}/min": min(values)}
