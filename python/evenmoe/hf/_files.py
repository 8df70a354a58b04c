"""Checks the files that transformers is about to load.

By itself it falls back on pickles, follows an index out of its folder, does not say which shard is
damaged, and casts quantised tensors that the config does not declare.
"""

import os
from pathlib import Path
from typing import Any

from transformers import utils

from evenmoe._checkpoint import INDEX, SINGLE, Checkpoint, shown

HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)


class Files(Checkpoint):
    """Finds and decodes files as transformers will."""

    operation = "hf.from_pretrained"

    def __init__(self, source: Any, options: dict[str, Any]) -> None:
        super().__init__(os.fspath(source) if isinstance(source, os.PathLike) else source)
        self.folder = self.folder and self.folder / (options.get("subfolder") or "")
        self._variant = options.get("variant")
        self._options = {name: options[name] for name in HUB_OPTIONS if name in options}
        self._options["_raise_exceptions_for_missing_entries"] = False
        self._downloaded: dict[str, Path] = {}

    def checked_headers(self, config: Any) -> dict[str, Any]:
        """Those of all tensors. A hub model's shards are downloaded, once its index has passed."""
        self._options["_commit_hash"] = getattr(config, "_commit_hash", None)
        # With peft installed, transformers also loads an adapter that lies beside the model.
        if utils.is_peft_available() and self.find("adapter_config.json"):
            self.require("adapter_model.safetensors")
        if (named := getattr(config, "transformers_weights", None)) is not None:
            key = "transformers_weights in config.json"
            endings = ".safetensors", ".safetensors.index.json"
            self.weights_names = (self.checked_name(key, named, *endings),)
        elif self._variant:
            parts = (name.rpartition(".") for name in (SINGLE, INDEX))
            self.weights_names = tuple(f"{stem}.{self._variant}.{end}" for stem, _, end in parts)
        if self.folder is None:
            self._download(*set(self.shard_names.values()))  # All at once.
        return self.headers()

    def download(self, name: str) -> Path | None:
        self._download(name)
        return self._downloaded.get(name)

    def _download(self, *names: str) -> None:
        if missing := sorted(set(names) - self._downloaded.keys()):
            for path in utils.hub.cached_files(self._source, missing, **self._options) or ():
                self._downloaded |= {n: Path(path) for n in missing if path.endswith(f"/{n}")}

    def json_text(self, path: Path) -> str:
        return path.read_text("utf-8")

    def read_index(self, name: str, path: Path) -> dict[str, Any]:
        index = super().read_index(name, path)
        if not isinstance(metadata := index.get("metadata"), dict):
            rule = "have a metadata object, which transformers needs"
            raise ValueError(self.message(name, rule, shown(metadata)))
        return index
