"""A checkpoint -> a Hugging Face folder that appears only once it gives the learner's logits. All on the CPU."""

import gc
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig

from verl_like.config.load import load_config
from verl_like.config.plan import MemoryPlan
from verl_like.config.schema import Config
from verl_like.controller.checkpoints import Checkpoint, find_checkpoint
from verl_like.controller.evaluation import with_model_of
from verl_like.controller.run_folder import finish_model_folder
from verl_like.errors import CheckpointError, ConfigError
from verl_like.learner.learner import Learner
from verl_like.models.files import ModelFiles, explain_loading, read_model_files
from verl_like.models.loading import auto_class
from verl_like.models.vision import tower_of
from verl_like.records import Family
from verl_like.storage import Folder

PROBE = "Tom has 12 apples, gives 5 away and buys 30. How many has he now?"
# Both sides compute in float32, so only the order of sums differs.
TOLERANCE = 1e-4


def write_checked(source: str, out: str, overrides: Sequence[str], merge_lora: bool) -> float:
    folder = Path(out).expanduser().resolve()
    if "://" in out or folder.is_file() or any(folder.glob("*")):
        raise ConfigError(f"Cannot export to {out}. Name a local folder that is new or empty.")
    if folder.is_mount():
        raise ConfigError(f"Cannot export to {out}, since a mount point cannot be replaced. Name a folder inside it.")
    config, checkpoint = load_config([*overrides, "trainer.val_only=true"]), find_checkpoint(source)
    config = with_model_of(checkpoint, config)
    files = read_model_files(config.model)
    tokens = torch.tensor(files.tokenizer.encode(PROBE))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f"{folder.name}.", folder.parent) as staging:
            (partial := Path(staging, folder.name)).mkdir()
            expected = _write(partial, checkpoint, config, files, tokens, merge_lora)
            gc.collect()  # the learner, before a second model loads
            gap = _check(_load_stock(partial, files, config.model.trust_remote_code), tokens, *expected)
            finish_model_folder(partial, checkpoint.state.step)
            partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot export {checkpoint.folder} to {out}: {error}") from error
    return gap


@torch.no_grad()
def _write(
    folder: Path, checkpoint: Checkpoint, config: Config, files: ModelFiles, tokens: Tensor, merge_lora: bool
) -> tuple[Tensor, list[Tensor]]:
    """Returns the learner's logits before any merging, and the weights of its vision tower, which text cannot probe."""
    learner = Learner(config, files, MemoryPlan("float32", len(tokens), len(tokens), False, 1, 0), torch.device("cpu"))
    learner.load(Folder(str(checkpoint.folder)), checkpoint.tensor_files)
    model = learner.model
    logits = model.logits(model.packed_hidden_states(tokens, torch.arange(len(tokens)), (Family(len(tokens)),)))
    if merge_lora and learner.policy.adapted is not None:
        learner.write_folder(folder, dict(learner.policy.adapted.merge_and_unload().named_parameters()), None)
    else:
        learner.export(folder)
    return logits, [weight.to(learner.export_dtype) for weight in tower_of(model.module).parameters()]


def _load_stock(folder: Path, files: ModelFiles, trusts_code: bool) -> Any:
    """As a user would, from the folder alone."""
    options = {"dtype": torch.float32, "trust_remote_code": trusts_code}
    with explain_loading("the export"):
        if not (folder / "adapter_config.json").exists():
            return auto_class(files).from_pretrained(folder, **options)
        import peft

        if (folder / "config.json").exists():
            options["config"] = AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
        base = peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
        return peft.PeftModel.from_pretrained(
            auto_class(files).from_pretrained(base, **options), folder
        ).base_model.model


@torch.no_grad()
def _check(stock: Any, tokens: Tensor, logits: Tensor, tower: list[Tensor]) -> float:
    gap = float((stock(input_ids=tokens[None], use_cache=False).logits[0] - logits).norm() / logits.norm())
    if not gap <= TOLERANCE:
        raise CheckpointError(
            f"Nothing was exported: in stock transformers, the logits differ from the learner's by {gap:.1e}, and "
            f"{TOLERANCE:.0e} is allowed. If you merged an adapter on tied embeddings, export it unmerged."
        )
    stored = list(tower_of(stock).parameters())
    if len(stored) != len(tower) or not all(torch.equal(a, b.float()) for a, b in zip(stored, tower, strict=True)):
        raise CheckpointError("Nothing was exported: in stock transformers, the vision tower is not the learner's.")
    return gap
