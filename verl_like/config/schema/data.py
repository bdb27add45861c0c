"""`data.*`"""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from verl_like.config.schema.base import (
    OptionalCount,
    Section,
    Strings,
)

MAX_IMAGE_PIXELS = 2**26
Pixels = Annotated[int, Field(gt=0, le=MAX_IMAGE_PIXELS)]


class DataConfig(Section):
    train_files: Strings = ()
    """Parquet, JSONL, JSON or CSV files, or hub data sets as `owner/name[:config][@split]`."""
    val_files: Strings = ()
    """Validation sets, in the same forms. Without any, the run does not validate."""
    prompt_key: str = "prompt"
    """The column that holds the prompt, as text or as messages."""
    answer_key: str | None = None
    """The column that holds the truth. Unset: `reward_model.ground_truth`, else `answer`."""
    image_key: str = "images"
    """The column that holds a row's images, one for each `<image>` in its prompt. Failing that, `image`."""
    min_pixels: Pixels | None = None
    """Smaller images are scaled up to this area. Unset: the limit of the model's processor."""
    max_pixels: Pixels | None = None
    """Larger images are scaled down to this area. Unset: the limit of the model's processor."""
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
    """Tokens, after the chat template, those of images included."""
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

    @model_validator(mode="after")
    def _check_pixels(self) -> "DataConfig":
        if (self.min_pixels or 0) > (self.max_pixels or MAX_IMAGE_PIXELS):
            raise ValueError(f"data.min_pixels={self.min_pixels} is above data.max_pixels={self.max_pixels}. Lower it.")
        return self

    @property
    def max_length(self) -> int:
        return self.max_prompt_length + self.max_response_length
