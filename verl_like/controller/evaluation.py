"""What `trainer.val_only` implies: which weights are evaluated, and where the results go."""

import itertools
import json
import logging
from pathlib import Path

from verl_like.config.schema import Config
from verl_like.config.schema.model import ModelConfig
from verl_like.controller.checkpoints import Checkpoint, explain_reading, find_checkpoint, latest_checkpoint
from verl_like.controller.resume import model_identity
from verl_like.controller.run_folder import RunFolder
from verl_like.errors import ConfigError
from verl_like.models.files import explain_loading, read_model_files
from verl_like.storage import as_path

logger = logging.getLogger(__name__)
ADAPTER_SHAPE = ("lora_rank", "lora_alpha", "target_modules", "exclude_modules")


def plan_evaluation(config: Config) -> tuple[Config, Checkpoint | None]:
    config, checkpoint = _with_base_of_adapter(config), None
    if config.trainer.resume_from_path is not None:
        checkpoint = find_checkpoint(config.trainer.resume_from_path)
    elif config.trainer.resume_mode == "auto" and (latest := _latest_of_run(config)):
        if _starts_from(latest, config.model):
            checkpoint = latest
        else:
            logger.info("%s was trained from another model, and is passed over.", latest.folder)
    config = with_model_of(checkpoint, config) if checkpoint else config
    source = str(checkpoint.folder) if checkpoint else None
    logger.info("Evaluating %s.", source or config.model.lora_adapter_path or config.model.path)
    sampling = config.rollout.val_kwargs
    if sampling.n > 1 and not (sampling.do_sample or sampling.temperature):
        logger.warning("Greedy responses are all alike, so pass@k is the mean. Set rollout.val_kwargs.temperature.")
    start = {"resume_mode": "resume_path" if checkpoint else "disable", "resume_from_path": source}
    trainer = config.trainer.changed(**start, **_own_folders(config), default_hdfs_dir=None, rollout_data_dir=None)
    # Engines are sized by these two.
    data, rollout = config.data.changed(train_batch_size=1), config.rollout.changed(n=config.rollout.val_kwargs.n)
    return config.changed(trainer=trainer, data=data, rollout=rollout), checkpoint


def with_model_of(checkpoint: Checkpoint, config: Config) -> Config:
    """Takes from the checkpoint whatever describes its model, and the user left unset."""
    given = {key.split(".")[1] for key in config.origin.keys if key.startswith("model.")}
    stored = {name: value for name, value in checkpoint.state.model.items() if name not in given}
    own = config.model.model_dump(mode="json")
    for name in given & checkpoint.state.model.keys():
        if isinstance(trained := checkpoint.state.model[name], dict):
            stored[name] = trained | own[name]
        elif name in ADAPTER_SHAPE and trained != own[name]:
            raise ConfigError(f"{checkpoint.folder} was trained with model.{name}={trained}. Leave that key out.")
    model = ModelConfig.model_validate(own | stored)
    if model.path is None:
        raise ConfigError(f"{checkpoint.folder} does not name its model. Give the run's model.* settings.")
    if not _starts_from(checkpoint, model):
        problem = f"{checkpoint.folder} was trained from other files than those now in {model.path}"
        problem += f" and {model.lora_adapter_path}." if model.lora_adapter_path else "."
        # A hub name is known by its revision and a folder by its weights, so one may yet be a copy of the other.
        was_folder = checkpoint.state.identity["model"].startswith("weights ")
        if "path" not in given or was_folder == Path(model.path).expanduser().is_dir():
            raise ConfigError(f"{problem} Set model.path to the model that the run started from.")
        logger.warning("%s Weights that it did not train come from there.", problem)
    actor = config.actor.changed(freeze_vision_tower=checkpoint.state.identity["actor.freeze_vision_tower"])
    return config.changed(model=model, actor=actor)


def _latest_of_run(config: Config) -> Checkpoint | None:
    with explain_reading(folder := RunFolder(config).checkpoints):
        return latest_checkpoint(folder)


def _starts_from(checkpoint: Checkpoint, model: ModelConfig) -> bool:
    return model_identity(read_model_files(model), model).items() <= checkpoint.state.identity.items()


def _with_base_of_adapter(config: Config) -> Config:
    """Lets `model.path` name an adapter, such as a LoRA run's `final/`."""
    folder, model = Path(config.model.path or "").expanduser(), config.model
    if model.path is None or not (folder / "adapter_config.json").exists():
        return config
    patched, template = folder / "config.json", folder / "chat_template.jinja"
    with explain_loading(f"model.path={folder}"):
        base = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        overrides = (json.loads(patched.read_bytes()) if patched.exists() else {}) | model.override_config
    if not base:
        raise ConfigError(f"The adapter {folder} names no base. Give it as model.lora_adapter_path, with model.path.")
    chat = model.custom_chat_template or (template.read_text(encoding="utf-8") if template.exists() else None)
    changes = {"lora_adapter_path": str(folder), "override_config": overrides, "custom_chat_template": chat}
    return config.changed(model=model.changed(path=base, **changes))


def _own_folders(config: Config) -> dict[str, str | None]:
    """Never among earlier results, which may also be those of a run that is still training."""
    folder, dumps = as_path(config.trainer.default_local_dir), config.trainer.validation_data_dir
    if config.trainer.default_hdfs_dir or any(folder.glob("[!.]*")):
        folder = next(own for n in itertools.count(1) if not (own := folder / "evaluations" / str(n)).exists())
    if dumps and any(as_path(dumps).glob("*.jsonl")):
        dumps = str(folder / "responses")
        logger.info("trainer.validation_data_dir has earlier responses, so these go to %s.", dumps)
    return {"default_local_dir": str(folder), "validation_data_dir": dumps}
