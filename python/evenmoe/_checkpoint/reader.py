"""Reads single tensors from a safetensors checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, cast

from safetensors import SafetensorError, safe_open
from torch import Tensor

from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.headers import Header
from evenmoe._checkpoint.messages import LOADING, shown
from evenmoe._torch.library import error_message

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_MAX_CONFIG_BYTES, _MAX_INDEX_BYTES = 2**24, 2**28
_MAX_NAME_BYTES = 255  # As on most file systems.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    """A file is downloaded and opened only when something in it is asked for.

    A host with a loader of its own overrides how files are found and decoded, to check the very
    files that it will read.
    """

    operation = LOADING
    # In transformers' order: a model saved whole may lie beside an older one's index.
    weights_names: Sequence[str] = SINGLE, INDEX

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            rule, got = "be a string or a path", type(source).__name__
            raise TypeError(self.message("folder_or_hub_id", rule, got))
        self._source, self._revision = os.fspath(source), revision
        self.name = shown(self._source)
        # Path.expanduser raises for an unknown user.
        place = Path(os.path.expanduser(source))  # noqa: PTH111
        self.folder = place if place.is_dir() else None
        is_hub_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not place.exists()
        if self.folder is None and not is_hub_id:
            rule, got = "be a folder or a hub id", "the file " * place.exists() + self.name
            raise FileNotFoundError(self.message("folder_or_hub_id", rule, got))
        self._shards: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}

    @cached_property
    def config(self) -> Config:
        return Config(self.read_json(*self.require("config.json")), self.operation)

    def __contains__(self, name: str) -> bool:
        return name in self.shard_names

    def names(self, prefix: str | tuple[str, ...] = "") -> Iterator[str]:
        return (name for name in self.shard_names if name.startswith(prefix))

    def header(self, name: str) -> Header:
        return Header.of(self._entry(name))

    def headers(self) -> dict[str, Header]:
        """Of all that the shards hold, whether or not the index lists it."""
        shards = map(self._shard, sorted(set(self.shard_names.values())))
        return {key: Header.of(s.get_slice(key)) for s in shards for key in s.keys()}  # noqa: SIM118

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        """The whole tensor, or only this index of its first axis. Its type has been checked."""
        self._entry(name)
        shard = self.shard_names[name]
        try:
            if index is None:
                return cast(Tensor, self._shard(shard).get_tensor(name))
            # pread would read every index.
            with safe_open(self._paths[shard], framework="pt") as mapped:
                return cast(Tensor, mapped.get_slice(name)[index].clone())
        except SafetensorError as error:
            rule = "stay whole while it is read"
            raise ValueError(self.message(shard, rule, shown(str(error)))) from None

    @cached_property
    def shard_names(self) -> dict[str, str]:
        """Each tensor's."""
        name, path = self.require(*self.weights_names)
        if name.endswith(".safetensors"):
            return dict.fromkeys(self._shard(name, path).keys(), name)
        shards = self.read_index(name, path).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            rule = "have a weight_map from tensors to files"
            raise ValueError(self.message(name, rule, shown(shards)))
        checked: set[str] = set()
        for shard in shards.values():
            if not isinstance(shard, str) or shard not in checked:
                checked.add(self.checked_name(name, shard, ".safetensors"))
        return shards

    def checked_name(self, named_by: str, name: object, *endings: str) -> str:
        if not (isinstance(name, str) and self._is_inside(name)):
            raise ValueError(self.message(named_by, "name files in its own folder", shown(name)))
        if not name.endswith(endings):
            rule = "name .safetensors files (pickles are not read)"
            raise ValueError(self.message(named_by, rule, shown(name)))
        return name

    def require(self, *names: str) -> tuple[str, Path]:
        """The first of these files that there is."""
        for name in names:
            if path := self.find(name):
                return name, path
        wanted = " or ".join(names) + " (pickles are not read)" * (names == self.weights_names)
        raise FileNotFoundError(self.message(self.name, f"hold {wanted}", "no such file"))

    def find(self, name: str) -> Path | None:
        if self.folder is None:
            return self.download(name)
        return self.folder / name if os.path.lexists(self.folder / name) else None

    def download(self, name: str) -> Path | None:
        import huggingface_hub  # Slow to import, and not needed for a folder.
        from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            path = huggingface_hub.hf_hub_download(self._source, name, revision=self._revision)
        except RemoteEntryNotFoundError:
            return None
        except OSError as error:
            if name == SINGLE and isinstance(error, LocalEntryNotFoundError):
                return None  # Offline, a cached model of several files looks like this.
            wanted = f"{SINGLE} or {INDEX}" if name == INDEX else name
            rule = f"be a folder, or a hub model whose {wanted} can be downloaded"
            raise OSError(self.message(self.name, rule, repr(str(error)))) from error
        return Path(path)

    def read_index(self, name: str, path: Path) -> dict[str, Any]:
        return self.read_json(name, path, _MAX_INDEX_BYTES)

    def read_json(self, name: str, path: Path, most: int = _MAX_CONFIG_BYTES) -> dict[str, Any]:
        if (size := self._size(name, path)) > most:
            raise ValueError(self.message(name, f"have at most {most:,} bytes", f"{size:,}"))
        try:
            document = json.loads(self.json_text(path))
        except (ValueError, RecursionError) as error:
            raise ValueError(self.message(name, "be JSON", _failure(size, error))) from None
        if not isinstance(document, dict):
            raise ValueError(self.message(name, "hold an object", type(document).__name__))
        return document

    def json_text(self, path: Path) -> bytes | str:
        return path.read_bytes()

    def message(self, argument: str, rule: str, got: object) -> str:
        return error_message(self.operation, argument, rule, got)

    def _entry(self, name: str) -> Any:
        if name not in self:
            raise ValueError(self.message(self.name, f"hold {name}", "no such tensor"))
        try:
            return self._shard(self.shard_names[name]).get_slice(name)
        except SafetensorError:
            rule = f"hold {name} as {INDEX} says"
            raise ValueError(self.message(self.shard_names[name], rule, "no such tensor")) from None

    def _shard(self, name: str, path: Path | None = None) -> Any:
        if name not in self._shards:
            path = path or self.require(name)[1]
            size = self._size(name, path)
            try:
                # A mapping would keep each page that was read, and double the process's size.
                self._shards[name] = safe_open(path, framework="pt", backend="pread")
                self._paths[name] = path
            except SafetensorError as error:
                rule = "be a whole safetensors file"
                raise ValueError(self.message(name, rule, _failure(size, error))) from None
        return self._shards[name]

    def _size(self, name: str, path: Path) -> int:
        """safetensors reports any file that it cannot open as missing, and waits on a pipe."""
        if path.exists() and not path.is_file():
            raise ValueError(self.message(name, "be a file", "a folder, pipe or device"))
        try:
            with path.open("rb") as file:
                return file.seek(0, os.SEEK_END)
        except OSError as error:
            raise type(error)(self.message(name, "be readable", shown(error.strerror))) from None

    def _is_inside(self, name: str) -> bool:
        """The file may be a link, as in the hub's cache, but no folder on the way may lead out."""
        if not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
            return False
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
            return False
        if self.folder is None or len(path.parts) == 1:
            return True
        parent = os.path.realpath(self.folder / path.parent)  # Path.resolve raises for a loop.
        return Path(parent).is_relative_to(self.folder.resolve())


def _failure(size: int, error: Exception) -> str:
    """The size gives away an unfinished download, or a Git LFS pointer."""
    return f"{size:,} bytes: {shown(str(error))}"
