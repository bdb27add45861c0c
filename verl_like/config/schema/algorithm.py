"""`algorithm.*` and `async_training.*`"""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from verl_like.config.schema.actor import KlForm
from verl_like.config.schema.base import Fraction, OptionalCount, Section

Estimator = Literal["grpo", "rloo", "gpg", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline"]


class KlControlConfig(Section):
    type: Literal["fixed", "adaptive"] = "fixed"
    """Whether the coefficient follows the measured KL."""
    kl_coef: NonNegativeFloat = 0.001
    """The (starting) weight of the KL in the reward."""
    horizon: PositiveInt = 10000
    """Responses over which the adaptive coefficient moves by at most 20%."""
    target_kl: PositiveFloat = 0.1
    """The KL that the adaptive coefficient aims for."""


class FilterGroupsConfig(Section):
    enable: bool = False
    """DAPO's dynamic sampling: replace groups whose responses all have the same `metric`."""
    metric: str | None = None
    """A field of the reward (`acc`, `score`), `seq_reward` or `seq_final_reward`. Unset: `score`."""
    mean_between: tuple[float, float] | None = None
    """EasyR1's rule instead: keep a group if its mean `metric` is strictly between these, such as `[0.01,0.99]`."""
    max_num_gen_batches: OptionalCount = None
    """Stop if a step is still short of groups after this many times `data.gen_batch_size` prompts."""


class RolloutCorrectionConfig(Section):
    rollout_is: Literal["token", "sequence", "geometric"] | None = None
    """Weigh the policy loss by the learner's probability over the engine's."""
    rollout_is_threshold: PositiveFloat = 2
    """The largest weight."""
    rollout_is_batch_normalize: bool = False
    """Divide the weights by their mean."""
    rollout_rs: str | None = None
    """Rejection rules, with commas between, such as `token_k1,seq_mean_k3`."""
    rollout_rs_threshold: str | None = None
    """One bound for all rules or one for each: `low_high` or `high` for `k1`, and `high` for the others."""
    bypass_mode: bool = False
    """Take the engine's log-probs as the old ones, and `loss_type` as the loss."""
    loss_type: Literal["ppo_clip", "reinforce"] = "ppo_clip"
    """The loss under `bypass_mode`. Only `reinforce` uses the weights."""


class AsyncConfig(Section):
    enable: bool = False
    """Generate and train at once. Setting any other key of this section turns it on."""
    staleness_threshold: NonNegativeFloat = 0.1
    """How far generation may run ahead, as a share of a step's prompts."""
    trigger_parameter_sync_step: PositiveInt = 4
    """Fetches a step. The engines get new weights after each step."""
    require_batches: PositiveInt | None = 1
    """Mini-batches a fetch. With null, a fetch is `data.train_batch_size` prompts."""
    max_lag: Annotated[int, Field(ge=0)] = 4
    """No trained token is more than this many steps old."""
    partial_rollout: bool = True
    """New weights interrupt generation, which goes on under them. Otherwise they wait for it."""
    use_rollout_log_probs: bool = True
    """Take the engine's log-probs as the old ones. Otherwise the learner computes them at each fetch."""
    compute_prox_log_prob: bool = False
    """Compute the old log-probs with the weights that the step began with. Wins over the key above."""


class AlgorithmConfig(Section):
    adv_estimator: Estimator = "grpo"
    """How rewards become advantages."""
    norm_adv_by_std_in_grpo: bool = True
    """False gives Dr. GRPO's advantage."""
    gamma: Fraction = 1
    """The discount of `reinforce_plus_plus`."""
    use_kl_in_reward: bool = False
    """Subtract the KL from the reference policy from each token's reward."""
    kl_penalty: KlForm = "kl"
    """Its estimator."""
    kl_ctrl: KlControlConfig = KlControlConfig()
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: RolloutCorrectionConfig = RolloutCorrectionConfig()
