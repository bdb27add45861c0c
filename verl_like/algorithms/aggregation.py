"""Every aggregation mode is a weight for each token, so no learner needs to know about modes."""

from dataclasses import dataclass

from verl_like.config.schema import Config
from verl_like.config.schema.actor import Aggregation


@dataclass(frozen=True)
class BatchSize:
    """A whole mini-batch, with the responses that are skipped. Local counts would let packing change the gradient."""

    num_episodes: int
    num_tokens: int
    """Those that were not rejected."""


def token_weight(mode: Aggregation, episode_length: int, batch: BatchSize, scale_factor: float) -> float:
    match mode:
        case "token-mean":
            return 1 / max(batch.num_tokens, 1)
        case "seq-mean-token-sum":
            return 1 / batch.num_episodes
        case "seq-mean-token-mean":
            return 1 / (batch.num_episodes * max(episode_length, 1))
        case "seq-mean-token-sum-norm":
            return 1 / (batch.num_episodes * scale_factor)


def policy_aggregation(config: Config) -> Aggregation:
    """The mode of the policy term alone; entropy and KL always follow `loss_agg_mode`."""
    by_episode = config.loss_mode in ("gspo", "sapo", "geo_mean")
    return "seq-mean-token-mean" if by_episode else config.actor.loss_agg_mode
