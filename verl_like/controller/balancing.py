"""Deals a fetch's episodes to the learners, so that each has about the same work in every update."""

import heapq
import math
from collections.abc import Callable, Sequence

from verl_like.learner.worker import Share
from verl_like.records import Group


def deal(
    updates: Sequence[Sequence[Group]], num_replicas: int, attention_length: float, is_skipped: Callable[[Group], bool]
) -> list[list[Share]]:
    """`attention_length` is the context at which a token's attention costs as much as the rest of it."""
    shares: list[list[Share]] = [[] for _ in range(num_replicas)]
    for groups in updates:
        costs = {group.id: _cost(group, _scores(group), attention_length) for group in groups}
        fair = sum(costs[group.id] for group in groups if not is_skipped(group)) / num_replicas
        pieces = []
        for group in groups:
            # Splitting a group repeats its prompt, so it is done only where whole ones cannot even out.
            is_large = num_replicas > 1 and not is_skipped(group) and costs[group.id] > fair / 2
            for scores in _split(_scores(group), math.ceil(2 * costs[group.id] / fair - 1e-9) if is_large else 1):
                pieces.append((0 if is_skipped(group) else _cost(group, scores, attention_length), group, scores))
        loads = [(0.0, len(shares[replica]), replica) for replica in range(num_replicas)]
        heapq.heapify(loads)
        for cost, group, scores in sorted(pieces, key=lambda piece: -piece[0]):
            load, count, replica = loads[0]
            heapq.heapreplace(loads, (load + cost, count + 1, replica))
            shares[replica].append(Share(group.id, group.payload, scores))
    return shares


def _scores(group: Group) -> dict[int, float]:
    scores = (outcome.shaped_score for outcome in group.outcomes)
    return {index: score for index, score in enumerate(scores) if score is not None}


def _split(scores: dict[int, float], count: int) -> list[dict[int, float]]:
    items = list(scores.items())
    return [dict(items[start::count]) for start in range(min(count, len(items)))]


def _cost(group: Group, scores: dict[int, float], attention_length: float) -> float:
    prompt = len(group.prompt.token_ids)
    outcomes = [group.outcomes[index] for index in scores]
    segments = [(0, prompt), *((prompt, outcome.response_length) for outcome in outcomes)]
    return sum(length * (1 + (start + length / 2) / attention_length) for start, length in segments)
