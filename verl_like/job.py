"""Everything that is checked and decided before a model loads."""

import math
from dataclasses import dataclass

from verl_like.config.checks import check_combinations
from verl_like.config.plan import GIB, Layout, MemoryPlan, ModelShape
from verl_like.config.planner import plan_memory
from verl_like.config.render import hide_secrets
from verl_like.config.schema import Config
from verl_like.data.prompts import PromptSet, load_prompts
from verl_like.errors import ConfigError
from verl_like.learner.megatron.support import check_megatron
from verl_like.models.files import ModelFiles, read_model_files
from verl_like.models.loading import build_without_weights
from verl_like.models.vision import tower_activations
from verl_like.rollout.engines.servers.installs import choose_engine
from verl_like.rollout.engines.servers.own import user_options
from verl_like.rollout.engines.servers.plan import plan_server


@dataclass(frozen=True)
class Job:
    config: Config
    files: ModelFiles
    train: PromptSet
    """With `trainer.val_only`, the validation set."""
    validation: PromptSet | None
    layout: Layout
    shape: ModelShape
    memory: MemoryPlan

    @property
    def steps_per_epoch(self) -> int:
        return len(self.train) // self.config.step_size

    @property
    def attention_length(self) -> float:
        """The context at which a token's attention takes as many operations as its matrix products."""
        shape = self.shape
        return (
            (2 * shape.query_size + 2 * shape.kv_size + 3 * shape.mlp_size) * shape.hidden_size / (2 * shape.query_size)
        )

    def last_step(self, first_step: int = 0) -> int:
        """Dynamic sampling and failed rewards use up prompts, and can end the run sooner."""
        trainer = self.config.trainer
        by_epochs = first_step + trainer.total_epochs * self.steps_per_epoch
        by_prompts = (self.config.rollout.total_rollout_steps or 0) // self.config.step_size
        return min(by_epochs, trainer.total_training_steps or by_epochs, by_prompts or by_epochs)

    @property
    def prompt_sets(self) -> list[PromptSet]:
        return [self.train] if self.validation is None else [self.train, self.validation]


def prepare_job(config: Config, layout: Layout) -> Job:
    config = _with_engine(config, layout)
    data, files = config.data, read_model_files(config.model)
    if config.actor.uses_megatron:
        check_megatron(config, files)
    context = getattr(files.config.get_text_config(), "max_position_embeddings", None)
    if context is not None and data.max_length > context:
        raise ConfigError(
            f"data.max_prompt_length={data.max_prompt_length} plus data.max_response_length={data.max_response_length} "
            f"is beyond the model's context of {context} tokens. Lower them, or if the model can do more, "
            "set model.override_config.max_position_embeddings."
        )

    def load(paths: tuple[str, ...], max_samples: int | None, key: str) -> PromptSet:
        return load_prompts(
            paths,
            data,
            files.tokenizer,
            max_samples=max_samples,
            seed=config.data_seed,
            key=key,
            image_processor=files.images,
        )

    val_only = config.trainer.val_only
    train = None if val_only else load(data.train_files, data.train_max_samples, "data.train_files")
    if train is not None and len(train) < config.step_size:
        size_key = "actor.ppo_mini_batch_size" if config.async_training.enable else "data.train_batch_size"
        raise ConfigError(
            f"The run would have no steps: a step takes {config.step_size} prompts, and the data has "
            f"{len(train)} usable rows. Lower {size_key}."
        )
    validation = load(data.val_files, data.val_max_samples, "data.val_files") if data.val_files else None
    train = train or validation
    assert train is not None
    shape = _model_shape(files, config, train.has_images, layout.device.type != "cpu")
    sets = [train] if validation is None else [train, validation]
    if (highest := max(prompts.highest_token_id for prompts in sets)) >= shape.vocabulary_size:
        raise ConfigError(
            f"The tokenizer gives token {highest}, and the model knows {shape.vocabulary_size}. "
            "Check that the files in model.path belong together."
        )
    longest = max(prompts.longest for prompts in sets)
    memory = plan_memory(config, shape, layout, longest)
    if config.model.is_pure_bfloat16 and memory.dtype != "bfloat16" and not val_only:
        raise ConfigError("model.master_dtype=bfloat16 needs model.dtype=bfloat16 and actor.strategy=fsdp2.")
    if config.rollout.name != "torch":
        user_options(plan_server(config, files, memory))
    return Job(config, files, train, validation, layout, shape, memory)


def _with_engine(config: Config, layout: Layout) -> Config:
    """Checks the settings again, now that `auto` and the number of devices are known."""
    rollout = config.rollout.model_copy(update={"name": choose_engine(config.rollout, layout.device.type != "cpu")})
    trainer = config.trainer.model_copy(update={"n_gpus_per_node": layout.learners_per_node})
    check_combinations(config.model_copy(update={"rollout": rollout, "trainer": trainer}))
    return config.model_copy(update={"rollout": rollout})


def describe(job: Job) -> str:
    config, memory, example = job.config, job.memory, job.train[0]
    actor, batch, device = config.actor, config.step_size, job.layout.device
    updates = math.ceil(config.fetch_size / actor.ppo_mini_batch_size) * actor.ppo_epochs * config.fetches_per_step
    rows = {
        "model": f"{config.model.path}: {job.shape.num_parameters:,} parameters, {job.shape.num_trainable:,} trained",
        "data": f"{_describe_set(job.train)} to train on, {_describe_set(job.validation)} to validate on",
        "prompt": f"{example.text!r} ({example.origin}, {len(example.token_ids)} tokens)",
        "truth": repr(example.truth),
        "algorithm": f"{config.algorithm.adv_estimator} advantages, {config.loss_mode} loss, "
        f"{actor.loss_agg_mode}, {'with' if config.needs_reference else 'no'} reference policy",
        "steps": f"{job.last_step()}, each of {batch} prompts x {config.rollout.n} responses and {updates} update(s)",
        "placement": f"{_describe_placement(job)}, in {memory.dtype}",
        "memory": f"about {memory.peak_bytes / GIB:.1f} of {device.memory_bytes / GIB:.1f} GiB a device",
        "budget": f"{memory.token_budget} tokens a pack, {memory.max_num_seqs} responses decoded at once, "
        f"{'with' if memory.recompute else 'no'} recomputation",
        "folder": config.trainer.default_local_dir,
    }
    if config.algorithm.rollout_correction.rollout_is and not config.uses_importance_weights:
        rows["note"] = "rollout_is has no effect, since the PPO ratio is already against the engine's log-probs"
    if config.trainer.val_only:
        rows["data"] = f"{_describe_set(job.train)} to validate on, {config.rollout.val_kwargs.n} response(s) each"
        del rows["algorithm"], rows["steps"]
    lines = [*rows.items(), *(("verl", note) for note in config.origin.notes)]
    return "\n".join(["Plan", *(f"  {name:<10} {hide_secrets(text)}" for name, text in lines)])


def _describe_placement(job: Job) -> str:
    layout, memory = job.layout, job.memory
    parts = [f"{layout.nnodes} x {layout.learners_per_node} learner(s) on {layout.device.name}"]
    if spread := memory.sharding or memory.megatron:
        parts.append(f"sharded over {memory.sharding.fsdp_size}" if memory.sharding else str(memory.megatron))
        offloaded = {"weights": spread.param_offload, "optimizer": spread.optimizer_offload}
        parts += [f"{name} offloaded" for name, on in offloaded.items() if on]
    on_host = {"reference": memory.takes_turns and job.config.needs_reference, "optimizer": memory.optimizer_offload}
    parts += [f"{name} offloaded" for name, on in on_host.items() if on]
    if memory.sharding and memory.sequence_parallel_size > 1:
        parts.append(f"sequences split over {memory.sequence_parallel_size}")
    rollout = job.config.rollout
    engine = rollout.name + f" over {rollout.tensor_model_parallel_size}" * (rollout.tensor_model_parallel_size > 1)
    if not layout.num_engines:
        return ", ".join([*parts, f"taking turns with the engine ({engine})"])
    timing = "at the same time" if job.config.async_training.enable else "in turn"
    where = "stock server(s)" if rollout.servers else "other device(s)"
    return ", ".join([*parts, f"{layout.num_engines} {where} generating {timing} ({engine})"])


def _describe_set(prompts: PromptSet | None) -> str:
    if prompts is None:
        return "no rows"
    changes = {"dropped": prompts.num_dropped, "truncated": prompts.num_truncated}
    return f"{len(prompts):,} rows" + "".join(f" ({n:,} long prompts {how})" for how, n in changes.items() if n)


def _model_shape(files: ModelFiles, config: Config, has_images: bool, is_compiled: bool = False) -> ModelShape:
    module = build_without_weights(files, config.model, config.actor.freeze_vision_tower)
    parameters, trains = list(module.parameters()), not config.trainer.val_only
    text = files.config.get_text_config()
    num_heads = getattr(text, "num_attention_heads", 1)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // num_heads
    mlp_size = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None)
    return ModelShape(
        num_parameters=sum(parameter.numel() for parameter in parameters),
        num_trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad and trains),
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        query_size=num_heads * head_size,
        kv_size=(getattr(text, "num_key_value_heads", None) or num_heads) * head_size,
        mlp_size=(mlp_size if isinstance(mlp_size, int) else 4 * text.hidden_size)
        * (getattr(text, "num_experts_per_tok", None) or 1),
        vocabulary_size=text.vocab_size,
        num_heads=num_heads,
        num_experts=getattr(text, "num_experts", None) or 0,
        expert_size=getattr(text, "moe_intermediate_size", None) or 0,
        tower_activations=tower_activations(module, is_compiled) if has_images else (0, 0),
        has_head_norms=any(name.endswith("q_norm") for name, _ in module.named_modules()),
    )
