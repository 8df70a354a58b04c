"""Reads single tensors from a safetensors checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from evenmoe._library import complaint
from evenmoe._schemes import Header

LOADING = "MoE.from_pretrained"
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load_complaint(argument: str, expected: str, got: object) -> str:
    return complaint(LOADING, argument, expected, got)


class Checkpoint:
    """A file is downloaded and opened only when something in it is asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self._source = os.fspath(source)
        self._revision = revision
        self._folder: Path | None = Path(source).expanduser()
        self._shards: dict[str, Any] = {}
        if not self._folder.is_dir():
            if not (isinstance(source, str) and _HUB_ID.fullmatch(source)) or self._folder.exists():
                rule = "be a folder or a hub id"
                raise FileNotFoundError(
                    load_complaint("folder_or_hub_id", rule, repr(self._source))
                )
            self._folder = None
        self.config = _read_json(self._require("config.json"))

    def __contains__(self, name: str) -> bool:
        return name in self._shard_names

    def header(self, name: str) -> Header:
        return Header.of(self._entry(name))

    def tensor(self, name: str, rows: slice | None = None) -> Tensor:
        """The whole tensor, or only these indices of its first axis."""
        tensor: Tensor = self._entry(name)[... if rows is None else rows]
        return tensor

    def _entry(self, name: str) -> Any:
        if name not in self:
            raise ValueError(load_complaint(self._source, f"hold {name}", "no such tensor"))
        shard = self._shard_names[name]
        try:
            return self._open(shard).get_slice(name)
        except SafetensorError as error:
            raise ValueError(load_complaint(shard, f"hold {name}", f"'{error}'")) from error

    @cached_property
    def _shard_names(self) -> dict[str, str]:
        index = self._find(_INDEX)
        if index is None:
            return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)
        names = _read_json(index).get("weight_map")
        if not isinstance(names, dict):
            raise ValueError(load_complaint(_INDEX, "have a weight_map", "none"))
        return names

    def _open(self, shard: str) -> Any:
        if shard not in self._shards:
            if (
                not isinstance(shard, str)
                or PurePath(shard).is_absolute()
                or ".." in PurePath(shard).parts
            ):
                raise ValueError(
                    load_complaint(_INDEX, "name files in its own folder", repr(shard))
                )
            try:
                self._shards[shard] = safe_open(self._require(shard), framework="pt")
            except SafetensorError as error:
                rule = "be a whole safetensors file"
                raise ValueError(load_complaint(shard, rule, f"'{error}'")) from error
        return self._shards[shard]

    def _require(self, name: str) -> Path:
        path = self._find(name)
        if path is None:
            wanted = f"{_SINGLE} or {_INDEX} (pickles are not read)" if name == _SINGLE else name
            raise FileNotFoundError(load_complaint(self._source, f"hold {wanted}", "no such file"))
        return path

    def _find(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None

        import huggingface_hub  # Slow to import, and not needed for a folder.
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            return Path(
                huggingface_hub.hf_hub_download(self._source, name, revision=self._revision)
            )
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            if name == _INDEX and isinstance(error, LocalEntryNotFoundError):
                return None  # Offline, a cached model of one file looks like this.
            rule = f"be a folder, or a hub model whose {name} can be downloaded"
            raise OSError(load_complaint(self._source, rule, f"'{error}'")) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(load_complaint(path.name, "be JSON", f"'{error}'")) from error
    if not isinstance(document, dict):
        raise ValueError(load_complaint(path.name, "hold an object", type(document).__name__))
    return document
