"""Everything that is checked and decided before a model loads."""

from dataclasses import dataclass

from verl_like.config.checks import check_combinations
from verl_like.config.plan import Layout, MemoryPlan, ModelShape
from verl_like.config.planner import plan_memory
from verl_like.config.schema import Config
from verl_like.data.prompts import PromptSet, load_prompts
from verl_like.errors import ConfigError
from verl_like.learner.megatron.support import check_megatron
from verl_like.models.files import ModelFiles, read_model_files
from verl_like.models.shape import model_shape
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
    shape = model_shape(files, config, train.has_images, layout.device.type != "cpu")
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
    name = choose_engine(config.rollout, layout.device.type != "cpu")
    config = config.changed(rollout=config.rollout.changed(name=name))
    check_combinations(config.changed(trainer=config.trainer.changed(n_gpus_per_node=layout.learners_per_node)))
    return config
