"""DAPO's overlong shaping, and the values that its dynamic sampling compares."""

from verl_like.config.schema.reward import OverlongBufferConfig
from verl_like.errors import ConfigError
from verl_like.records import Outcome


def length_penalty(num_tokens: int, max_response_length: int, config: OverlongBufferConfig) -> float:
    if not config.enable or config.len is None:
        return 0.0
    free_length = (config.max_resp_len or max_response_length) - config.len
    return min(0.0, (free_length - num_tokens) / config.len * config.penalty_factor)


def filter_values(outcomes: list[Outcome], metric: str | None) -> list[object]:
    """What dynamic sampling compares within a group, leaving out any KL in the reward."""
    if metric in ("seq_reward", "seq_final_reward"):
        return [outcome.shaped_score for outcome in outcomes]
    if metric in (None, "score"):
        return [outcome.reward.score for outcome in outcomes]
    # A response that took the score set for errors has no fields.
    rewards = [outcome.reward for outcome in outcomes if outcome.reward.error is None]
    for reward in rewards:
        if metric not in reward.details:
            raise ConfigError(
                f"algorithm.filter_groups.metric={metric} is not a field of the reward. "
                f"Choose from {', '.join(reward.details)}, seq_reward and seq_final_reward."
            )
    return [reward.details[metric] for reward in rewards]
