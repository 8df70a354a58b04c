"""Reads single tensors from a safetensors checkpoint, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.files import load_error, open_shard, read_index, read_json, shown
from evenmoe._checkpoint.schemes import Header

MAX_CONFIG_BYTES = 2**24

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    """A file is downloaded and opened only when something in it is asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            rule, got = "be a string or a path", type(source).__name__
            raise TypeError(load_error("folder_or_hub_id", rule, got))
        self._source = os.fspath(source)
        self._revision = revision
        self.name = shown(self._source)
        # Path.expanduser raises for an unknown user.
        self._folder: Path | None = Path(os.path.expanduser(source))  # noqa: PTH111
        self._shards: dict[str, Any] = {}
        if not self._folder.is_dir():
            if not (isinstance(source, str) and _HUB_ID.fullmatch(source)) or self._folder.exists():
                rule = "be a folder or a hub id"
                got = f"the file {self.name}" if self._folder.exists() else self.name
                raise FileNotFoundError(load_error("folder_or_hub_id", rule, got))
            self._folder = None
        self.config = Config(read_json(self._require(_CONFIG), _CONFIG, MAX_CONFIG_BYTES))

    def __contains__(self, name: str) -> bool:
        return name in self._shard_names

    def names(self, prefix: str | tuple[str, ...] = "") -> Iterator[str]:
        return (name for name in self._shard_names if name.startswith(prefix))

    def header(self, name: str) -> Header:
        return Header.of(self._entry(name))

    def tensor(self, name: str, rows: slice | None = None) -> Tensor:
        """The whole tensor, or only these indices of its first axis."""
        tensor: Tensor = self._entry(name)[... if rows is None else rows]
        return tensor

    def _entry(self, name: str) -> Any:
        if name not in self:
            raise ValueError(load_error(self.name, f"hold {name}", "no such tensor"))
        shard = self._shard_names[name]
        if shard not in self._shards:
            self._shards[shard] = open_shard(self._require(shard), shard)
        try:
            return self._shards[shard].get_slice(name)
        except SafetensorError:
            rule = f"hold {name} as {_INDEX} says"
            raise ValueError(load_error(shard, rule, "no such tensor")) from None

    @cached_property
    def _shard_names(self) -> dict[str, str]:
        # In transformers' order: a model saved whole may lie beside an older one's index.
        if single := self._find(_SINGLE):
            self._shards[_SINGLE] = open_shard(single, _SINGLE)
            return dict.fromkeys(self._shards[_SINGLE].keys(), _SINGLE)
        return read_index(self._require(_INDEX), _INDEX, self._folder)

    def _require(self, name: str) -> Path:
        path = self._find(name)
        if path is None:
            wanted = f"{_SINGLE} or {_INDEX} (pickles are not read)" if name == _INDEX else name
            raise FileNotFoundError(load_error(self.name, f"hold {wanted}", "no such file"))
        return path

    def _find(self, name: str) -> Path | None:
        if self._folder is not None:
            path = self._folder / name
            return path if path.is_symlink() or path.exists() else None

        import huggingface_hub  # Slow to import, and not needed for a folder.
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            return Path(
                huggingface_hub.hf_hub_download(self._source, name, revision=self._revision)
            )
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            if name == _SINGLE and isinstance(error, LocalEntryNotFoundError):
                return None  # Offline, a cached model of several files looks like this.
            wanted = f"{_SINGLE} or {_INDEX}" if name == _INDEX else name
            rule = f"be a folder, or a hub model whose {wanted} can be downloaded"
            raise OSError(load_error(self.name, rule, repr(str(error)))) from error
