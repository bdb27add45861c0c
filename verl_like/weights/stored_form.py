"""Weights as a Hugging Face folder names and shapes them, which is how vLLM and SGLang know them."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from verl_like.batching import batches_up_to
from verl_like.weights.broadcast import BUCKET_BYTES, Named


class StoredForm:
    def __init__(self, module: PreTrainedModel) -> None:
        """`module` needs no weights."""
        self._module = module

    def buckets(self, weights: Iterable[Named]) -> Iterator[dict[str, Tensor]]:
        for bucket in batches_up_to(weights, BUCKET_BYTES, lambda named: named[1].nbytes):
            # Copies, since files and handles want each tensor to own its memory.
            stored = revert_weight_conversion(self._module, dict(bucket))
            yield {name: weight.detach().contiguous().clone() for name, weight in stored.items()}
