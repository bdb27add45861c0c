"""The sizes of a model that the planner needs, from its config alone."""

from verl_like.config.plan import ModelShape
from verl_like.config.schema import Config
from verl_like.models.files import ModelFiles
from verl_like.models.loading import build_without_weights
from verl_like.models.vision import tower_activations


def model_shape(files: ModelFiles, config: Config, has_images: bool, is_compiled: bool = False) -> ModelShape:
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
