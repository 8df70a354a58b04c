"""Checks the files that transformers is about to load.

By itself it falls back on pickles, follows an index out of its folder, does not say which shard is
damaged, and casts quantised tensors that the config does not declare.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import utils

from evenmoe._checkpoint.files import (
    LOADING,
    MAX_INDEX_BYTES,
    is_inside,
    load_error,
    open_shard,
    read_index,
    read_json,
    shown,
)
from evenmoe._checkpoint.reader import MAX_CONFIG_BYTES
from evenmoe._checkpoint.schemes import Header

OPERATION = "hf.from_pretrained"
HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token"),
)

_SINGLE, _INDEX = ".safetensors", ".safetensors.index.json"


def check_config(source: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """The source may also be the file itself."""
    with in_our_name():
        path = Path(source)
        if not path.is_file():
            path = _Source(source, options).require("config.json")["config.json"]
        _read_plain_json(path, path.name, MAX_CONFIG_BYTES)


def checked_headers(
    source: str | os.PathLike[str], config: Any, options: dict[str, Any]
) -> dict[str, Header]:
    """Those of all tensors. A hub model's shards are downloaded, once its index has passed."""
    with in_our_name():
        files = _Source(source, options, getattr(config, "_commit_hash", None))
        # With peft installed, transformers also loads an adapter that lies beside the model.
        if utils.is_peft_available() and files.find("adapter_config.json"):
            files.require("adapter_model.safetensors")
        name, path = files.first(_weights_names(config, options.get("variant"), files.folder))
        shards = {name: path}
        if not name.endswith(_SINGLE):
            metadata = _read_plain_json(path, name, MAX_INDEX_BYTES).get("metadata")
            names = sorted(set(read_index(path, name, files.folder).values()))
            if not isinstance(metadata, dict):
                rule = "have a metadata object, which transformers needs"
                raise ValueError(load_error(name, rule, shown(metadata)))
            shards = files.require(*names)
        headers: dict[str, Header] = {}
        for name, path in shards.items():
            with open_shard(path, name) as shard:
                keys = shard.keys()
                headers |= {key: Header.of(shard.get_slice(key)) for key in keys}
        return headers


@contextlib.contextmanager
def in_our_name() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if not str(error).startswith(LOADING):
            raise
        raise type(error)(OPERATION + str(error).removeprefix(LOADING)) from None


class _Source:
    """Finds files where transformers will."""

    def __init__(
        self, source: str | os.PathLike[str], options: dict[str, Any], commit: str | None = None
    ) -> None:
        self._source = os.fspath(source)
        self._options = {name: options[name] for name in HUB_OPTIONS if name in options}
        self._options |= {"_commit_hash": commit, "_raise_exceptions_for_missing_entries": False}
        place = Path(source)
        self.folder = place / (options.get("subfolder") or "") if place.is_dir() else None
        if self.folder is None and (place.exists() or place.is_absolute()):
            got = ("the file " if place.exists() else "") + shown(self._source)
            raise FileNotFoundError(load_error("folder_or_hub_id", "be a folder or a hub id", got))

    def find(self, *names: str) -> dict[str, Path]:
        if self.folder is not None:
            paths = {name: self.folder / name for name in names}
            return {name: path for name, path in paths.items() if os.path.lexists(path)}
        cached = utils.hub.cached_files(self._source, list(names), **self._options) or ()
        return {name: Path(path) for path in cached for name in names if path.endswith(f"/{name}")}

    def require(self, *names: str) -> dict[str, Path]:
        found = self.find(*names)
        if missing := [name for name in names if name not in found]:
            raise self._lacks(missing[0])
        return found

    def first(self, names: list[str]) -> tuple[str, Path]:
        for name in names:
            if found := self.find(name):
                return name, found[name]
        raise self._lacks(f"{' or '.join(names)} (pickles are not read)")

    def _lacks(self, wanted: str) -> FileNotFoundError:
        got = "no such file" + (" on the hub or in its cache" if self.folder is None else "")
        return FileNotFoundError(load_error(shown(self._source), f"hold {wanted}", got))


def _weights_names(config: Any, variant: str | None, folder: Path | None) -> list[str]:
    """In transformers' order."""
    named = getattr(config, "transformers_weights", None)
    if named is None:
        parts = (f"model{ending}".rpartition(".") for ending in (_SINGLE, _INDEX))
        return [".".join(filter(None, (stem, variant, suffix))) for stem, _, suffix in parts]
    if not (
        isinstance(named, str) and is_inside(named, folder) and named.endswith((_SINGLE, _INDEX))
    ):
        rule = "name a safetensors file or index in its own folder (pickles are not read)"
        raise ValueError(load_error("transformers_weights in config.json", rule, shown(named)))
    return [named]


def _read_plain_json(path: Path, name: str, max_bytes: int) -> dict[str, Any]:
    document = read_json(path, name, max_bytes)
    data = path.read_bytes()
    encoding = json.detect_encoding(data)
    if encoding == "utf-8" and data.decode(errors="replace").encode() == data:
        return document
    got = {"utf-8": "another encoding", "utf-8-sig": "such a mark"}.get(encoding, encoding.upper())
    rule = "be UTF-8 without a byte-order mark, which is all that transformers reads"
    raise ValueError(load_error(name, rule, got))
