"""What can be read about a model without loading its weights."""

import contextlib
import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from omegaconf import OmegaConf
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from verl_like.config.schema.model import ModelConfig
from verl_like.errors import ConfigError
from verl_like.models.image_processor import ImageProcessor, read_image_processor
from verl_like.models.vision import FeatureCache


@dataclass(frozen=True)
class ModelFiles:
    path: str
    config: PreTrainedConfig
    """With `model.override_config` applied."""
    tokenizer: PreTrainedTokenizerBase
    stop_token_ids: frozenset[int]
    identity: str
    """Changes with the weights and their config, and not with the folder that holds them."""
    images: ImageProcessor | None
    """None for a model of text alone."""
    image_features: FeatureCache

    @property
    def media_token_ids(self) -> frozenset[int]:
        """Placeholders. One that is sampled must end its response, since a server would look for its image."""
        return self.images.media_token_ids if self.images else frozenset()

    def save_processors(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        if self.images:
            self.images.save(folder)


def read_model_files(settings: ModelConfig) -> ModelFiles:
    assert settings.path is not None
    folder = Path(settings.path).expanduser()
    path = str(folder) if folder.is_dir() else settings.path
    if not folder.is_dir() and (path.startswith(("/", ".", "~")) or path.count("/") > 1 or folder.exists()):
        raise ConfigError(f"model.path={path} is not a folder. Give a Hugging Face folder, or a hub name (owner/name).")
    if (folder / "adapter_config.json").exists():
        raise ConfigError(
            f"model.path={path} is a LoRA adapter. Give it as model.lora_adapter_path, with its base here."
        )
    with explain_loading(f"model.path={path}"):
        stock = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
        config = _override(stock, path, settings.override_config) if settings.override_config else stock
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
        images = read_image_processor(path, config, tokenizer, settings.image_processor_kwargs)
    if getattr(config, "quantization_config", None):
        raise ConfigError(f"model.path={path} is quantized, and cannot be trained. Use the model's unquantized form.")
    # The tokenizer's own template may know nothing of images.
    with_images = images.stored_settings.get("chat_template") if images else None
    tokenizer.chat_template = settings.custom_chat_template or with_images or tokenizer.chat_template
    # A hub model's weights may not be here yet, but its files are cached in a folder named for their revision.
    config_file = Path(cached_file(path, "config.json") or "")
    weights = weights_identity(folder) if folder.is_dir() else f"{path}@{config_file.parent.name}"
    identity = f"{weights}, config {xxhash.xxh3_64_hexdigest(config_file.read_bytes())}"
    features = FeatureCache(int(settings.image_cache_gib * 2**30))
    return ModelFiles(path, config, tokenizer, _stop_token_ids(path, config, tokenizer), identity, images, features)


@contextlib.contextmanager
def explain_loading(setting: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ConfigError):
        raise
    except Exception as error:  # transformers, the hub client and safetensors share no error type
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{setting} comes with code of its own. If you trust it, set model.trust_remote_code=true."
            ) from error
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(f"Cannot load {setting}: {cause}\nCheck the name, and that its files are whole.") from error


def weights_identity(folder: Path) -> str:
    """Hashes samples from all over each file, since hashing a large model whole would take minutes."""
    digest = xxhash.xxh3_64()
    for file in sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*model*.bin")):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(size // 256, 4096)):
                stream.seek(offset)
                digest.update(stream.read(4096))
    return f"weights {digest.hexdigest()}"


def _override(stock: PreTrainedConfig, path: str, changes: dict[str, Any]) -> PreTrainedConfig:
    """Patches the JSON and not the object, so that derived values follow."""
    stored, _ = PreTrainedConfig.get_config_dict(path)
    known = {*stored, *stock.to_dict(), "rope_scaling", "rope_theta"}
    for name in changes:
        # Scripts switch off every family's dropout names, whichever the model has.
        if name not in known and not name.endswith(("dropout", "pdrop")):
            nearest = difflib.get_close_matches(name, known, 1, 0)[0]
            raise ConfigError(f"model.override_config.{name} is not in this model's config. Did you mean {nearest}?")
    changes = dict(changes)
    if stored.get("rope_parameters"):
        # Newer files keep both older settings in one place, which would win over them.
        rope = {"rope_theta": changes.pop("rope_theta")} if "rope_theta" in changes else {}
        scaling = dict(changes.pop("rope_scaling", None) or {})
        rope |= {"rope_type" if name == "type" else name: value for name, value in scaling.items()}
        changes["rope_parameters"] = rope | changes.get("rope_parameters", {})
    patched: Any = OmegaConf.to_container(OmegaConf.merge(stored, changes))
    config = type(stock).from_dict(patched)
    config.name_or_path = path
    return config


def _stop_token_ids(path: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    named = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    with contextlib.suppress(OSError):  # the file is optional
        named.append(GenerationConfig.from_pretrained(path).eos_token_id)
    return frozenset(token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids]))
