"""`actor.*`"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from verl_like.config.schema.base import Beta, Fraction, OptionalCount, Section, negative_as_none

LossMode = Literal["vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlForm = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to every trained parameter."""
    clip_grad: PositiveFloat = 1
    """The largest global gradient norm."""
    lr_warmup_steps: Annotated[int | None, BeforeValidator(negative_as_none)] = None
    """Steps (not updates) of linear warm-up; the first has rate 0. Wins over the ratio."""
    lr_warmup_steps_ratio: Fraction = 0
    """Warm-up as a share of all steps."""
    lr_scheduler_type: Literal["constant", "cosine", "linear"] = "constant"
    """The rate after warm-up."""
    min_lr_ratio: Fraction = 0
    """Where the decay ends, as a share of `lr`."""


class PolicyLossConfig(Section):
    loss_mode: LossMode = "vanilla"
    """The policy loss."""


class FsdpConfig(Section):
    fsdp_size: OptionalCount = None
    """Devices that share one copy of the weights. Unset: one machine's if that fits easily, else all."""
    param_offload: bool | None = None
    """Keep weights, gradients and optimizer in host memory. Unset: only if memory demands it."""
    optimizer_offload: bool | None = None
    """Keep Adam's moments in host memory between updates. Unset: only if memory demands it."""


class MegatronConfig(Section):
    tensor_model_parallel_size: OptionalCount = None
    """Devices that split each layer's weights. Unset: only as many as memory demands."""
    pipeline_model_parallel_size: OptionalCount = None
    """Stages that split the layers. Unset: only as many as memory demands."""
    context_parallel_size: OptionalCount = None
    """Devices that split each pack's tokens. Unset: 1, unless the longest sequence needs more."""
    expert_model_parallel_size: OptionalCount = None
    """Devices that split each layer's experts. Unset: only as many as memory demands."""
    expert_tensor_parallel_size: OptionalCount = None
    """Devices that split each expert. Unset: 1 with expert parallelism, else the tensor-parallel size."""
    sequence_parallel: bool = True
    """Tensor-parallel devices also split the tokens between layers. Always on for a model with experts."""
    param_offload: bool | None = None
    """Keep masters and optimizer in host memory, and free the device between passes. Unset: if memory demands it."""
    optimizer_offload: bool | None = None
    """Keep Adam's moments in host memory between updates. Unset: only if memory demands it."""
    fp8: Literal["e4m3", "hybrid"] | None = None
    """The format of Transformer Engine's FP8 matrix products."""


class ActorConfig(Section):
    strategy: Literal["auto", "fsdp2", "megatron"] = "auto"
    """The learner. `auto` is FSDP2, which shards nothing on one device, unless `actor.megatron` has settings."""
    ppo_mini_batch_size: PositiveInt = 256
    """Prompts an optimizer update; at most a step's."""
    ppo_epochs: PositiveInt = 1
    """Passes over a step's responses."""
    shuffle: bool = False
    """Deal the groups into new mini-batches in each pass."""
    ppo_max_token_len_per_gpu: OptionalCount = None
    """Tokens in one forward pass. It never changes the gradient. Unset: chosen from free memory."""
    ulysses_sequence_parallel_size: OptionalCount = None
    """Devices that split each pack's tokens. Unset: 1, unless the longest sequence needs more."""
    freeze_vision_tower: bool = False
    """Train only the language model of a vision-language model."""
    fsdp_config: FsdpConfig = FsdpConfig()
    megatron: MegatronConfig = MegatronConfig()
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    clip_ratio: NonNegativeFloat = 0.2
    """Stands in for a bound below that is set to null."""
    clip_ratio_low: NonNegativeFloat | None = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_ratio_high: NonNegativeFloat | None = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3
    """The dual clip, for negative advantages."""
    tau_pos: PositiveFloat = 1
    """`sapo`'s temperature for positive advantages."""
    tau_neg: PositiveFloat = 1.05
    """`sapo`'s temperature for the others."""
    loss_agg_mode: Aggregation = "token-mean"
    """How token losses add up, always over the whole mini-batch."""
    loss_scale_factor: PositiveFloat | None = None
    """The length that `seq-mean-token-sum-norm` divides by. Unset: `data.max_response_length`."""
    entropy_coeff: float = 0
    """The weight of the entropy bonus."""
    use_kl_loss: bool = False
    """Add the KL from the reference policy to the loss."""
    kl_loss_coef: NonNegativeFloat = 0.001
    """Its weight."""
    kl_loss_type: KlForm = "low_var_kl"
    """Its estimator."""
    optim: OptimConfig = OptimConfig()

    @property
    def uses_megatron(self) -> bool:
        return self.strategy == "megatron" or (self.strategy == "auto" and self.megatron != MegatronConfig())

    @property
    def has_kl_term(self) -> bool:
        return self.use_kl_loss and self.kl_loss_coef > 0

    @property
    def needs_every_token(self) -> bool:
        """Otherwise a response whose advantage is 0 has no gradient."""
        return self.has_kl_term or self.entropy_coeff != 0
