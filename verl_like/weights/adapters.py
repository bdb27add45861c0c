"""A folder of PEFT adapters, which servers load by path. It may be a bucket that other runs use too."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash
from safetensors.torch import save

from verl_like.config.render import hide_secrets
from verl_like.errors import RunError
from verl_like.storage import AnyPath, remove_folder
from verl_like.weights.broadcast import Named
from verl_like.weights.stored_form import StoredForm


class AdapterStore:
    def __init__(self, folder: AnyPath, run: str, adapter_config: dict[str, Any], form: StoredForm) -> None:
        self.folder, self._run, self._form = folder, run, form
        self._config = json.dumps(adapter_config, sort_keys=True).encode()
        self._newest: dict[int, str] = {}

    def publish(self, weights: Iterable[Named], version: int) -> str:
        """Returns its name. With the content in the name, no cache can take one adapter for another."""
        if version in self._newest:  # for another server
            return self._newest[version]
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": weight.cpu()
            for bucket in self._form.buckets(weights)
            for name, weight in bucket.items()
        }
        data = save(tensors)
        name = f"{self._run}-v{version}-{xxhash.xxh3_64_hexdigest(self._config + data)}"
        # A bucket cannot rename. There each file appears whole, and the one that servers look for first comes last.
        partial = self.folder / (f"{name}.partial" if isinstance(self.folder, Path) else name)
        with self._explaining():
            if not (self.folder / name / "adapter_config.json").exists():
                partial.mkdir(parents=True, exist_ok=True)
                (partial / "adapter_model.safetensors").write_bytes(data)
                (partial / "adapter_config.json").write_bytes(self._config)
                if partial.name != name:
                    partial.rename(self.folder / name)
        self._newest = {version: name}
        return name

    def owns(self, name: str) -> bool:
        return re.fullmatch(rf"{re.escape(self._run)}-v\d+-[0-9a-f]{{16}}(\.partial)?", name) is not None

    def clear(self, keep: Collection[str]) -> None:
        with self._explaining():
            for adapter in list(self.folder.glob(f"{self._run}-v*")):
                if self.owns(adapter.name) and adapter.name not in keep:
                    remove_folder(adapter)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of bucket has errors of its own
            raise RunError(f"Cannot keep adapters in {hide_secrets(str(self.folder))}: {error!r}") from error
