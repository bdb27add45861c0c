"""Every aggregation mode is a weight for each token, so no learner needs to know about modes."""

from dataclasses import dataclass

from verl_like.config.schema import ActorConfig, Aggregation


@dataclass(frozen=True)
class BatchSize:
    """A whole mini-batch, with the responses that are skipped. Local counts would let packing change the gradient."""

    num_episodes: int
    num_tokens: int


def token_weight(mode: Aggregation, episode_length: int, batch: BatchSize, scale_factor: float) -> float:
    match mode:
        case "token-mean":
            return 1 / batch.num_tokens
        case "seq-mean-token-sum":
            return 1 / batch.num_episodes
        case "seq-mean-token-mean":
            return 1 / (batch.num_episodes * episode_length)
        case "seq-mean-token-sum-norm":
            return 1 / (batch.num_episodes * scale_factor)


def policy_aggregation(config: ActorConfig) -> Aggregation:
    """The mode of the policy term alone; entropy and KL always follow `loss_agg_mode`."""
    return "seq-mean-token-mean" if config.policy_loss.loss_mode in ("gspo", "sapo") else config.loss_agg_mode
