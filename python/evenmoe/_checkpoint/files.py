"""Opens a checkpoint's JSON and safetensors files, or says what is wrong with them."""

import json
import os
import re
import reprlib
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from evenmoe._torch.library import error_message

LOADING = "MoE.from_pretrained"
MAX_INDEX_BYTES = 2**28
MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.

_LONGEST_NAME = 255  # In bytes, as on most file systems.
_LENGTH_BYTES = 8
_START_BYTES = 64
_IMPOSTORS = {
    rb"\Z": "an empty file",
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page",
    rb"PK\x03\x04": "a zip archive, such as torch.save writes (pickles are not read)",
    rb"\x80[\x02-\x05]": "a pickle (pickles are not read)",
    rb"GGUF": "a GGUF file",
    rb"\x00{16}": "zeros at its start, as an unfinished download leaves",
}
_brief = reprlib.Repr()
_brief.maxstring = 300


def load_error(argument: str, expected: str, got: object) -> str:
    return error_message(LOADING, argument, expected, got)


def shown(value: object) -> str:
    """For what came from outside: short, and with control characters spelt out."""
    return _brief.repr(value)


def read_json(path: Path, name: str, max_bytes: int) -> dict[str, Any]:
    start = _start(path, name)
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(load_error(name, f"have at most {max_bytes:,} bytes", f"{size:,}"))
    if impostor := _impostor(start):
        raise ValueError(load_error(name, "be JSON", impostor))
    # All that is used is ASCII, so a path or a comment in a Windows code page does no harm.
    text = path.read_bytes().decode(json.detect_encoding(start), "replace")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(load_error(name, "be JSON", _json_fault(error))) from None
    if not isinstance(document, dict):
        raise ValueError(load_error(name, "hold an object", type(document).__name__))
    return document


def read_index(path: Path, name: str, folder: Path | None) -> dict[str, str]:
    """Each tensor's shard. A model on the hub has no folder."""
    names = read_json(path, name, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(names, dict) or not names:
        rule = "have a weight_map from tensors to files"
        raise ValueError(load_error(name, rule, shown(names)))
    checked: set[str] = set()
    for shard in names.values():
        if not isinstance(shard, str) or shard not in checked:
            _check_shard_name(shard, name, folder)
            checked.add(shard)
    return names


def _check_shard_name(shard: object, named_by: str, folder: Path | None) -> None:
    if not (isinstance(shard, str) and is_inside(shard, folder)):
        raise ValueError(load_error(named_by, "name files in its own folder", shown(shard)))
    if not shard.endswith(".safetensors"):
        rule = "name .safetensors files (pickles are not read)"
        raise ValueError(load_error(named_by, rule, shown(shard)))


def is_inside(name: str, folder: Path | None) -> bool:
    """The file may be a link, as in the hub's cache, but no folder on the way may lead out."""
    if not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
        return False
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        return False
    if folder is None or len(path.parts) == 1:
        return True
    # Path.resolve raises for a loop of links.
    return Path(os.path.realpath(folder / path.parent)).is_relative_to(folder.resolve())


def open_shard(path: Path, name: str) -> Any:
    start = _start(path, name)  # safetensors reports any file that it cannot open as missing.
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        got = _shard_fault(path, start) or f"a damaged one ({shown(str(error))})"
        raise ValueError(load_error(name, "be a whole safetensors file", got)) from None


def _start(path: Path, name: str) -> bytes:
    if not path.exists():
        got = f"a broken link to {shown(str(path.readlink()))}"
        raise FileNotFoundError(load_error(name, "be a file", got))
    if not path.is_file():  # Opening a pipe would wait for ever.
        got = "a folder" if path.is_dir() else "a pipe, socket or device"
        raise ValueError(load_error(name, "be a file", got))
    try:
        with path.open("rb") as file:
            return file.read(_START_BYTES)
    except OSError as error:
        raise type(error)(load_error(name, "be readable", shown(error.strerror))) from None


def _impostor(start: bytes) -> str | None:
    return next((what for pattern, what in _IMPOSTORS.items() if re.match(pattern, start)), None)


def _json_fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "too deep a nesting" if isinstance(error, RecursionError) else "too long a number"
    text = error.doc.rstrip()
    unfinished = error.pos >= len(text) or (text.lstrip()[0] == "{" and text[-1] != "}")
    kind = "a truncated or damaged file" if unfinished else "a syntax error"
    near = text[max(error.pos - 20, 0) : error.pos + 20]
    return f"{kind} at line {error.lineno}, column {error.colno}, near {shown(near)} ({error.msg})"


def _shard_fault(path: Path, start: bytes) -> str | None:
    """The format is a header's length, that header in JSON, and the tensors' bytes."""
    size, length = path.stat().st_size, int.from_bytes(start[:_LENGTH_BYTES], "little")
    # A length may begin with the bytes that mark a pickle, so the brace decides.
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        short = f"a truncated one of {size} bytes" if size <= _LENGTH_BYTES else None
        return _impostor(start) or short or f"one that starts with {shown(start[:16])}"
    if length > MAX_HEADER_BYTES:
        return f"a header of {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
    if size < _LENGTH_BYTES + length:
        return f"a truncated one of {size:,} bytes, which ends inside its header"
    with path.open("rb") as file:
        file.seek(_LENGTH_BYTES)
        try:
            header = json.loads(file.read(length))
            ends = (v["data_offsets"][1] for k, v in header.items() if k != "__metadata__")
            whole = _LENGTH_BYTES + length + max(ends)
        except (ValueError, TypeError, LookupError, RecursionError):
            return None
    if size == whole:
        return None
    return f"{'a truncated' if size < whole else 'an overlong'} one: {size:,} bytes of {whole:,}"
