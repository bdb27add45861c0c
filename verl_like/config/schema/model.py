"""`model.*`"""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from verl_like.config.schema.base import (
    Section,
)


class ModelConfig(Section):
    path: str | None = None
    """A Hugging Face folder or hub name."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type; `auto` takes bfloat16 where the device has it."""
    master_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of trained weights, gradients and Adam's moments. bfloat16 halves their memory, and rounds stochastically."""
    override_config: dict[str, Any] = {}
    """Patches the model's `config.json` for engine, learner, reference and export."""
    custom_chat_template: str | None = None
    """A Jinja chat template that replaces the tokenizer's."""
    image_processor_kwargs: dict[str, Any] = {}
    """Options of the model's image processor, such as SmolVLM's `do_image_splitting`."""
    image_cache_gib: NonNegativeFloat = 2
    """The most host memory that each worker gives to a frozen vision tower's outputs."""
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

    @property
    def is_pure_bfloat16(self) -> bool:
        """An adapter is too small to gain from it."""
        return self.master_dtype == "bfloat16" and not self.uses_lora
