"""Loads weights, with LoRA where it is asked for."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from verl_like.config.schema import Config
from verl_like.config.schema.model import ModelConfig
from verl_like.errors import ConfigError
from verl_like.models.files import ModelFiles, explain_loading
from verl_like.models.language_model import LanguageModel
from verl_like.models.vision import TOWER_PARTS, Vision, tower_of

if TYPE_CHECKING:
    from peft import PeftModel


def load_weights(
    files: ModelFiles, settings: ModelConfig, dtype: torch.dtype, device: torch.device, loader: Any = None
) -> PreTrainedModel:
    with explain_loading(f"model.path={files.path}"):
        loaded: Any = (loader or auto_class(files)).from_pretrained(
            files.path,
            config=copy.deepcopy(files.config),
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(
            f"model.path={files.path} lacks {len(missing)} weights, such as {missing[0]}, which would start out "
            "random. Check that it is a whole causal language model, and that model.override_config fits it."
        )
    return module if loader else module.to(device)


def load_for_generation(config: Config, files: ModelFiles, dtype: torch.dtype, device: torch.device) -> LanguageModel:
    """An engine's own model. An adapter stays apart from the base, where bfloat16 would round most of it away."""
    module = load_weights(files, config.model, dtype, device)
    choose_trained(module, config)
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    return LanguageModel(module, dtype, config.data.max_length, vision=vision_of(module, files, config))


def build_without_weights(files: ModelFiles, settings: ModelConfig, freezes_tower: bool = False) -> PreTrainedModel:
    """The model's shapes alone, adapter included."""
    with explain_loading(f"model.path={files.path}"), torch.device("meta"):
        module = auto_class(files).from_config(
            copy.deepcopy(files.config), trust_remote_code=settings.trust_remote_code
        )
        _choose_trained(module, settings, freezes_tower, seed=0, with_weights=False)
    return module


def auto_class(files: ModelFiles) -> Any:
    return AutoModelForImageTextToText if files.images else AutoModelForCausalLM


def vision_of(
    module: PreTrainedModel, files: ModelFiles, config: Config, most_on_any_rank: Callable[[int], int] = int
) -> Vision | None:
    """Call it after `choose_trained`. A reference's tower has no gradient either, but differs from a trained one."""
    tower = tower_of(module)
    lacks_adapter = config.model.uses_lora and not any(weight.requires_grad for weight in tower.parameters())
    cache = files.image_features if config.actor.freeze_vision_tower or lacks_adapter else None
    return Vision(tower, files.images, cache, most_on_any_rank) if files.images else None


def choose_trained(module: PreTrainedModel, config: Config) -> "PeftModel | None":
    """Freezes what is not to be trained. Returns the PEFT model, with LoRA."""
    return _choose_trained(module, config.model, config.actor.freeze_vision_tower, config.trainer.seed, True)


def _choose_trained(
    module: PreTrainedModel, settings: ModelConfig, freezes_tower: bool, seed: int, with_weights: bool
) -> "PeftModel | None":
    tower = tower_of(module).requires_grad_(False) if freezes_tower else torch.nn.Module()
    if not settings.uses_lora:
        return None
    adapted = add_adapter(module, settings, seed, with_weights=with_weights, freezes_tower=freezes_tower)
    if any(weight.requires_grad for weight in tower.parameters()):
        raise ConfigError("model.lora_adapter_path adapts the vision tower. Set actor.freeze_vision_tower=false.")
    return adapted


def add_adapter(
    module: PreTrainedModel, settings: ModelConfig, seed: int, *, with_weights: bool = True, freezes_tower: bool = False
) -> "PeftModel":
    """Puts the adapter's layers into `module`, and freezes the rest."""
    import peft  # takes seconds, and only LoRA needs it

    head, path = module.get_output_embeddings(), settings.lora_adapter_path
    if path is None:
        targets, excluded = (_as_peft_names(names) for names in (settings.target_modules, settings.exclude_modules))
        if freezes_tower:
            names = excluded if isinstance(excluded, str) else rf"(.*\.)?({'|'.join(map(re.escape, excluded or ()))})"
            excluded = rf"model\.({'|'.join(TOWER_PARTS)})\..*|{names}"
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,  # type: ignore[arg-type]
            target_modules=targets,
            exclude_modules=excluded,
        )
    adapted: Any
    setting = "model.target_modules" if path is None else f"model.lora_adapter_path={path}"
    with explain_loading(setting), torch.random.fork_rng():
        torch.manual_seed(seed)
        if path is None:
            adapted = peft.get_peft_model(module, config)
        elif with_weights:
            adapted = peft.PeftModel.from_pretrained(module, str(Path(path).expanduser()), is_trainable=True)
        else:
            stored = peft.PeftConfig.from_pretrained(str(Path(path).expanduser()), inference_mode=False)
            adapted = peft.get_peft_model(module, stored)
    if module.get_output_embeddings() is not head:
        raise ConfigError(f"{setting} puts an adapter on the output head, which is not supported. Leave that one out.")
    return adapted.eval()


def _as_peft_names(names: str | tuple[str, ...] | None) -> str | list[str] | None:
    if isinstance(names, str):
        # PEFT reads a string as a pattern for the whole name, which a bare `q_proj` would never match.
        return [names] if names.isidentifier() else names
    return None if names is None else list(names)
