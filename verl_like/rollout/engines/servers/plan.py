"""What a server must be, to serve this run."""

import math
from dataclasses import dataclass
from typing import Any

from verl_like.config.plan import MemoryPlan
from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.models.files import ModelFiles
from verl_like.models.loading import build_without_weights
from verl_like.weights.stored_form import StoredForm

# For the buckets of an update, and for what PyTorch and NCCL take later.
_SPARE_SHARE = 0.1
_UNSERVED_LORA = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "target_parameters", "lora_bias")


@dataclass(frozen=True)
class ServerPlan:
    config: Config
    files: ModelFiles
    dtype: str
    max_num_seqs: int
    form: StoredForm
    adapter_config: dict[str, Any] | None
    trains_everything: bool
    """If so, a sleeping server need not keep its weights."""
    free_share: float | None
    """Of each GPU's memory, as the server starts. None on a CPU."""
    memory_share: float
    """What it may take."""
    sleeps: bool

    @property
    def config_changes(self) -> dict[str, Any]:
        changes = dict(self.config.model.override_config)
        if changes.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
            # Which spelling wins differs between readers, so each gets the outcome.
            changes.pop("rope_scaling", None)
            changes["rope_parameters"] = self.files.config.get_text_config().rope_parameters
        return changes


def plan_server(
    config: Config, files: ModelFiles, memory: MemoryPlan, gpu_bytes: tuple[int, int] | None = None
) -> ServerPlan:
    """`gpu_bytes` are a GPU's free and total memory."""
    module, rollout = build_without_weights(files, config.model, config.actor.freeze_vision_tower), config.rollout
    is_colocated = not (rollout.n_gpus_per_node or rollout.servers)
    free, total = gpu_bytes or (1, 1)
    usable = (
        min(free, total - memory.peak_bytes) if gpu_bytes and is_colocated and not rollout.free_cache_engine else free
    )
    share = rollout.gpu_memory_utilization or usable / total - _SPARE_SHARE
    if not 0 < share <= free / total:
        raise ConfigError(
            f"The learner leaves {usable / total:.0%} of each GPU, which is too little for {rollout.name}. Offload the "
            "learner, use more GPUs, or lower rollout.gpu_memory_utilization if you set it."
        )
    # What transformers keeps as a buffer, an engine may keep as a weight.
    is_trained = (tensor.requires_grad for tensor in module.state_dict(keep_vars=True).values())
    return ServerPlan(
        config,
        files,
        memory.dtype,
        memory.max_num_seqs,
        StoredForm(module),
        _adapter_config(module, config) if config.model.uses_lora else None,
        trains_everything=all(is_trained),
        free_share=gpu_bytes and free / total,
        memory_share=share,
        sleeps=is_colocated and rollout.free_cache_engine,
    )


def _adapter_config(module: Any, config: Config) -> dict[str, Any]:
    """Servers skip what they do not know, and would sample from another policy than the learner's."""
    adapter = module.peft_config["default"]
    layers = set(module.get_decoder().layers.parameters())
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    unserved = [name for name in _UNSERVED_LORA if getattr(adapter, name, None)]
    unserved += [name for name, weight in trained.items() if weight not in layers or ".lora_" not in name]
    if unserved:
        raise ConfigError(
            f"{config.rollout.name} serves only plain LoRA on the decoder's linear layers, and this adapter has "
            f"{unserved[0]}. Change model.target_modules, set actor.freeze_vision_tower=true, or use "
            "rollout.name=torch."
        )
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapter.r,
        "lora_alpha": adapter.lora_alpha * (math.sqrt(adapter.r) if adapter.use_rslora else 1),
        "target_modules": sorted({name.split(".lora_")[0].rsplit(".", 1)[-1] for name in trained}),
    }
