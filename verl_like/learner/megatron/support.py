"""What the Megatron learner covers. It is checked before a model loads, and without importing Megatron."""

from importlib.util import find_spec

from verl_like.config.schema import Config
from verl_like.errors import ConfigError
from verl_like.models.files import ModelFiles

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl")


def check_megatron(config: Config, files: ModelFiles) -> None:
    kind, text = files.config.model_type, files.config.get_text_config()
    if kind not in MODEL_TYPES:
        raise ConfigError(
            f"actor.strategy=megatron covers {', '.join(MODEL_TYPES)}, and model.path={files.path} is {kind}. "
            "Set actor.strategy=fsdp2."
        )
    features = {
        "LoRA": config.model.uses_lora,
        "model.master_dtype=bfloat16": config.model.is_pure_bfloat16,
        f"{kind} with attention_bias": getattr(text, "attention_bias", False),
        f"{kind} with mlp_bias": getattr(text, "mlp_bias", False),
        f"{kind} with hidden_act={text.hidden_act}": text.hidden_act != "silu",
        f"{kind} with a sliding_window": getattr(text, "sliding_window", None),
        f"{kind} with longrope": text.rope_parameters["rope_type"] == "longrope",
        f"{kind} with norm_topk_prob for one expert a token": getattr(text, "norm_topk_prob", False)
        and text.num_experts_per_tok == 1,
    }
    if uncovered := [name for name, is_used in features.items() if is_used]:
        raise ConfigError(f"actor.strategy=megatron does not cover {uncovered[0]}. Set actor.strategy=fsdp2.")
    if find_spec("megatron") is None:
        raise ConfigError(
            "actor.strategy=megatron needs megatron-core. Run `pip install '.[megatron]'` in the checkout."
        )
    if config.actor.megatron.fp8 and find_spec("transformer_engine") is None:
        raise ConfigError("actor.megatron.fp8 needs Transformer Engine. Install it, or leave that key unset.")
