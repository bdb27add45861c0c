"""Every setting, with its type, default and meaning."""

import dataclasses
import functools
from typing import Literal

from pydantic.fields import FieldInfo

from verl_like.config.schema.actor import ActorConfig, LossMode
from verl_like.config.schema.algorithm import AlgorithmConfig, AsyncConfig
from verl_like.config.schema.base import Section
from verl_like.config.schema.data import DataConfig
from verl_like.config.schema.model import ModelConfig
from verl_like.config.schema.reward import RewardConfig, RewardFunctionConfig
from verl_like.config.schema.rollout import RolloutConfig
from verl_like.config.schema.target import TargetConfig
from verl_like.config.schema.trainer import TrainerConfig


@dataclasses.dataclass(frozen=True)
class Origin:
    """How the settings were written. It is no part of what they are."""

    keys: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)
    """Those that the user set."""
    notes: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """What became of verl's keys."""


class Config(Section):
    _origin: Origin = Origin()

    hardware: str = "auto"
    """The hardware target: `cpu`, `nvidia`, `nvidia_flagos`, `rocm`, `metax` or your own. It fills in `target`."""
    dry_run: bool = False
    """Check data, reward and model config, print the plan, and stop."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    rollout: RolloutConfig = RolloutConfig()
    actor: ActorConfig = ActorConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    custom_reward_function: RewardFunctionConfig = RewardFunctionConfig()
    reward_model: RewardConfig = RewardConfig()
    async_training: AsyncConfig = AsyncConfig()
    trainer: TrainerConfig = TrainerConfig()
    target: TargetConfig = TargetConfig()

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def fetch_size(self) -> int:
        """The groups whose advantages are computed together."""
        batches = self.async_training.require_batches if self.async_training.enable else None
        return batches * self.actor.ppo_mini_batch_size if batches else self.data.train_batch_size

    @property
    def fetches_per_step(self) -> int:
        return self.async_training.trigger_parameter_sync_step if self.async_training.enable else 1

    @property
    def step_size(self) -> int:
        return self.fetch_size * self.fetches_per_step

    @property
    def bypasses_old_logprobs(self) -> bool:
        """Whether the engine's log-probs stand in for them."""
        overlap = self.async_training
        by_default = overlap.enable and overlap.use_rollout_log_probs and not overlap.compute_prox_log_prob
        return by_default or self.algorithm.rollout_correction.bypass_mode

    @property
    def loss_mode(self) -> LossMode | Literal["reinforce"]:
        correction = self.algorithm.rollout_correction
        if not correction.bypass_mode:
            return self.actor.policy_loss.loss_mode
        return "reinforce" if correction.loss_type == "reinforce" else "vanilla"

    @property
    def uses_importance_weights(self) -> bool:
        """A ratio against the engine's log-probs already corrects for them."""
        is_corrected = self.bypasses_old_logprobs and self.loss_mode != "reinforce"
        return self.algorithm.rollout_correction.rollout_is is not None and not is_corrected

    @property
    def needs_reference(self) -> bool:
        return (self.actor.has_kl_term or self.algorithm.use_kl_in_reward) and not self.trainer.val_only

    @property
    def data_seed(self) -> int:
        return self.trainer.seed if self.data.seed is None else self.data.seed


@functools.cache
def leaf_fields(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every setting, by its dotted key."""
    fields = {}
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            fields.update(leaf_fields(type(field.default), f"{prefix}{name}."))
        else:
            fields[prefix + name] = field
    return fields
