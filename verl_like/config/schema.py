"""Every setting, with its type, default and meaning."""

import functools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.fields import FieldInfo


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _negative_as_none(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _zero_as_none(value: Any) -> Any:
    return None if value == 0 else _negative_as_none(value)


Strings = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
# verl spells "off" as -1 or 0.
OptionalCount = Annotated[PositiveInt | None, BeforeValidator(_zero_as_none)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]

Estimator = Literal["grpo", "rloo", "remax", "reinforce_plus_plus", "reinforce_plus_plus_baseline"]
LossMode = Literal["vanilla", "gspo", "cispo", "sapo"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlForm = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+"
]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


class DataConfig(Section):
    train_files: Strings = ()
    """Parquet, JSONL, JSON or CSV files, or hub data sets as `owner/name[:config][@split]`."""
    val_files: Strings = ()
    """Validation sets, in the same forms. Without any, the run does not validate."""
    prompt_key: str = "prompt"
    """The column that holds the prompt, as text or as messages."""
    answer_key: str | None = None
    """The column that holds the truth. Unset: `reward_model.ground_truth`, else `answer`."""
    reward_fn_key: str = "data_source"
    """The column that picks the built-in reward and names validation metrics."""
    prompt_template: str | None = None
    """Rewrites the last user message: `{prompt}` stands for it, and `{name}` for the column `name`."""
    system_prompt: str | None = None
    """The system message of rows that have none."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    train_batch_size: Annotated[int, Field(ge=0)] = 1024
    """Prompts a step. Async training has its own sizes."""
    gen_batch_size: OptionalCount = None
    """Prompts in one round of dynamic sampling, for `max_num_gen_batches`. Unset: `train_batch_size`."""
    max_prompt_length: PositiveInt = 512
    """Tokens, after the chat template."""
    max_response_length: PositiveInt = 512
    """Tokens. A reply that is cut here is scored and trained like any other."""
    filter_overlong_prompts: bool = False
    """Drop prompts over the limit when loading."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """What happens to a prompt over the limit that is not dropped."""
    shuffle: bool = True
    """Draw the prompts in a new order each epoch."""
    seed: Annotated[int, Field(ge=0)] | None = None
    """Seeds the order and the subsampling. Unset: `trainer.seed`."""
    train_max_samples: OptionalCount = None
    """Train on at most this many rows."""
    val_max_samples: OptionalCount = None
    """Validate on at most this many rows."""

    @property
    def max_length(self) -> int:
        return self.max_prompt_length + self.max_response_length


class ModelConfig(Section):
    path: str | None = None
    """A Hugging Face folder or hub name."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type; `auto` takes bfloat16 where the device has it. Master weights are always float32."""
    override_config: dict[str, Any] = {}
    """Patches the model's `config.json` for engine, learner, reference and export."""
    custom_chat_template: str | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    enable_gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass. Unset: only if memory demands it."""
    lora_rank: Annotated[int, Field(ge=0)] = 0
    """Above 0, train a LoRA adapter of this rank."""
    lora_alpha: PositiveFloat = 16
    """The adapter's output is scaled by `lora_alpha / lora_rank`."""
    target_modules: str | tuple[str, ...] = "all-linear"
    """The modules that get an adapter, as PEFT names them."""
    exclude_modules: str | tuple[str, ...] | None = None
    """The modules that get none."""
    lora_adapter_path: str | None = None
    """Go on training this PEFT adapter, with its own rank and targets."""

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


class ValidationSampling(Section):
    do_sample: bool = False
    """Sample when validating. A temperature above 0 also turns sampling on."""
    temperature: NonNegativeFloat = 0
    """0 is greedy, or 1 with `do_sample`."""
    top_p: TopP = 1
    """Sample from the likeliest tokens that together have this probability."""
    top_k: OptionalCount = None
    """Sample from this many likeliest tokens."""
    n: PositiveInt = 1
    """Responses a prompt."""


class RolloutConfig(Section):
    name: Literal["auto", "torch"] = "auto"
    """The engine that generates."""
    n: PositiveInt = 8
    """Responses a prompt."""
    temperature: PositiveFloat = 1
    """Divides the logits of engine, learner and reference alike."""
    top_p: TopP = 1
    """Sample from the likeliest tokens that together have this probability."""
    top_k: OptionalCount = None
    """Sample from this many likeliest tokens."""
    ignore_eos: bool = False
    """Generate `max_response_length` tokens whatever they are; for benchmarks."""
    max_num_seqs: OptionalCount = None
    """Responses decoded at once. Unset: chosen from free memory."""
    nnodes: OptionalCount = None
    """Machines with devices that only generate. Unset: 1 if there are any."""
    n_gpus_per_node: OptionalCount = None
    """Such devices a machine, besides the trainer's. Unset: engines and learners take turns on the same devices."""
    total_rollout_steps: OptionalCount = None
    """In async training, the run ends after training on this many prompts."""
    val_kwargs: ValidationSampling = ValidationSampling()


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to every trained parameter."""
    clip_grad: PositiveFloat = 1
    """The largest global gradient norm."""
    lr_warmup_steps: Annotated[int | None, BeforeValidator(_negative_as_none)] = None
    """Steps (not updates) of linear warm-up; the first has rate 0. Wins over the ratio."""
    lr_warmup_steps_ratio: Fraction = 0
    """Warm-up as a share of all steps."""
    lr_scheduler_type: Literal["constant", "cosine"] = "constant"
    """The rate after warm-up."""
    min_lr_ratio: Fraction = 0
    """Where the cosine ends, as a share of `lr`."""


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


class ActorConfig(Section):
    strategy: Literal["auto", "fsdp2"] = "auto"
    """The learner. On one device nothing is sharded."""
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
    fsdp_config: FsdpConfig = FsdpConfig()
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
    def has_kl_term(self) -> bool:
        return self.use_kl_loss and self.kl_loss_coef > 0

    @property
    def needs_every_token(self) -> bool:
        """Otherwise a response whose advantage is 0 has no gradient."""
        return self.has_kl_term or self.entropy_coeff != 0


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
    max_num_gen_batches: OptionalCount = None
    """Stop if a step is still short of groups after this many times `data.gen_batch_size` prompts."""


class RolloutCorrectionConfig(Section):
    rollout_is: Literal["token", "sequence"] | None = None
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


class RewardFunctionConfig(Section):
    path: str | None = None
    """A Python file, or `pkg://module`, whose function scores every row."""
    name: str = "compute_score"
    """The function's name."""
    reward_kwargs: dict[str, Any] = {}
    """Further keyword arguments for it."""


class OverlongBufferConfig(Section):
    enable: bool = False
    """DAPO's length penalty."""
    len: PositiveInt | None = None
    """The penalty grows over this many last tokens before the limit."""
    penalty_factor: NonNegativeFloat = 1
    """The penalty at the limit."""
    max_resp_len: OptionalCount = None
    """The limit. Unset: `data.max_response_length`."""


class RewardConfig(Section):
    reward_manager: Literal["naive", "dapo", "prime", "batch"] = "naive"
    """With `batch`, the reward function gets lists, a group at a time. The others are alike."""
    overlong_buffer: OverlongBufferConfig = OverlongBufferConfig()
    timeout_s: PositiveFloat = 30
    """A call that takes longer is killed, and is an error."""
    error_score: float | None = None
    """The score of a response whose reward failed. Unset: the response leaves its group."""
    max_error_rate: Fraction = 0.2
    """The run stops when more than this share of recent rewards failed."""
    num_workers: OptionalCount = None
    """Reward processes. Unset: chosen from the number of cores."""


class TrainerConfig(Section):
    executor: Literal["auto", "local", "ray"] = "auto"
    """Where the workers run; `auto` takes Ray for more than one device, or inside a Ray cluster."""
    nnodes: PositiveInt = 1
    """Machines that train."""
    n_gpus_per_node: OptionalCount = None
    """Devices a machine that train; on CPUs, worker processes. Unset: all that are found, or one CPU worker."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds sampling, the data order and new adapters."""
    total_epochs: PositiveInt = 30
    """Passes over the data."""
    total_training_steps: OptionalCount = None
    """The run ends here or with the last epoch, whichever comes first."""
    project_name: str = "verl_like"
    """Part of the default folder."""
    experiment_name: str = "run"
    """Part of the default folder."""
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    """The run's folder."""
    default_hdfs_dir: str | None = None
    """An fsspec URL, such as `s3://bucket/run`, that takes the checkpoints and a copy of `final/`."""
    logger: Annotated[tuple[Literal["console"], ...], BeforeValidator(_as_list)] = ("console",)
    """Where metrics go besides `metrics.jsonl`."""
    val_before_train: bool = True
    """Validate at step 0."""
    test_freq: OptionalCount = None
    """Validate every this many steps. The last step always validates."""
    log_val_generations: Annotated[int, Field(ge=0)] = 0
    """At the end, show this many validation prompts with their first and last replies."""
    save_freq: OptionalCount = None
    """Keep a checkpoint every this many steps."""
    max_actor_ckpt_to_keep: OptionalCount = None
    """Keep only this many of them, and the best-validated one."""
    recovery_interval_s: PositiveFloat = 900
    """Whatever `save_freq` says, a rolling checkpoint is written this often."""
    resume_mode: Literal["auto", "disable", "resume_path"] = "auto"
    """`auto` goes on from the folder's last checkpoint, and `disable` starts afresh."""
    resume_from_path: str | None = None
    """A `global_step_N` folder to start from, also under other settings."""
    rollout_data_dir: str | None = None
    """Write each step's responses to `<step>.jsonl` here."""
    validation_data_dir: str | None = None
    """Write each validation's responses to `<step>.jsonl` here."""
    stall_timeout_s: PositiveFloat = 3600
    """The longest wait for the next group, or for a call to the workers."""
    max_restarts: Annotated[int, Field(ge=0)] = 3
    """How often the workers are restarted after a failure, and how often each engine is replaced."""
    scale_up_timeout_s: PositiveFloat = 1200
    """The longest wait for the devices of a cluster that is still growing."""


class Config(Section):
    hardware: Literal["auto", "cpu", "nvidia", "rocm", "metax"] = "auto"
    """The kind of device."""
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
        return self.actor.has_kl_term or self.algorithm.use_kl_in_reward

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
