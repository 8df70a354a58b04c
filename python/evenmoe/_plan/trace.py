"""Reads routing traces. The format is told from the first bytes, and nothing is unpickled."""

import re
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from torch import Tensor

from evenmoe._bench.workload import Shape
from evenmoe._plan import trace_csv

SHAPE_KEY = "evenmoe.shape"  # In a recorded trace's metadata: "H,I,E,K".
MOST_IDS = 2**30
MOST_LAYERS = 4096
MOST_CSV_BYTES = 2 * MOST_IDS  # An id takes a digit and a separator.
_FORMATS = ".npy, .safetensors or CSV"
_REFUSED = {
    rb"PK\x03\x04": "a zip archive (.pt, .npz or .xlsx)",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded",
    rb"\x1f\x8b": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_INTEGERS = {"I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


class Trace(NamedTuple):
    layers: dict[str, Tensor]  # int16 [T, K], with -1 for a skipped pick.
    notes: list[str]


def recorded_shape(path: Path) -> str | None:
    if _format(path) != "safetensors":
        return None
    with _open_safetensors(path) as file:
        return (file.metadata() or {}).get(SHAPE_KEY)


def read(path: Path, shape: Shape) -> Trace:
    notes: list[str] = []
    arrays: Iterator[tuple[str, Any]]
    match _format(path):
        case "npy":
            arrays = _read_npy(path, shape.top_k)
        case "safetensors":
            arrays = _read_safetensors(path, shape.top_k)
        case _:
            if (size := path.stat().st_size) > MOST_CSV_BYTES:
                raise _refusal(path, f"at most {MOST_CSV_BYTES:,} bytes of CSV", f"{size:,}")
            columns, notes = trace_csv.read(path, shape.top_k, MOST_LAYERS)
            arrays = ((name, np.frombuffer(ids, np.int32)) for name, ids in columns.items())
    layers = {name: _checked(path, name, ids, shape) for name, ids in arrays}
    highest = max(int(ids.max()) for ids in layers.values())
    if highest < 0:
        raise _refusal(path, "some picks", "only negative ids, which are skipped")
    if highest < shape.experts * 3 // 4:
        notes.append(f"No id is above {highest}, yet E is {shape.experts}. Is --shape the model's?")
    return Trace(dict(sorted(layers.items(), key=lambda item: _natural(item[0]))), notes)


def _refusal(path: Path, expected: str, got: object) -> ValueError:
    return ValueError(f"expected {str(path)!r} to hold {expected}, got {got}")


def _format(path: Path) -> str:
    if not path.is_file():
        other = "a folder" if path.is_dir() else "a pipe, socket or device"
        got = other if path.exists() else "no such file"
        raise ValueError(f"expected {str(path)!r} to be a regular file, got {got}")
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise _refusal(path, "a routing trace", "an empty file")
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start[4:9] == b"\0\0\0\0{":  # The end of the header's length, and its first character.
        return "safetensors"
    for magic, got in _REFUSED.items():
        if re.match(magic, start):
            raise _refusal(path, _FORMATS, got)
    if (suffix := path.suffix.lower()) in (".npy", ".safetensors"):
        raise _refusal(path, f"the {suffix} format", f"a file that starts with {start[:8]!r}")
    return "csv"


def _layer_count(path: Path, what: str, sizes: list[int], top_k: int) -> int:
    if len(sizes) not in (2, 3) or sizes[-1] != top_k or 0 in sizes:
        rule = f"[tokens, K] or [layers, tokens, K] ids with K = {top_k}"
        raise _refusal(path, rule, f"{sizes}{what}")
    return sizes[0] if len(sizes) == 3 else 1


def _check_totals(path: Path, layers: int, ids: int) -> None:
    if ids > MOST_IDS:
        raise _refusal(path, f"at most {MOST_IDS:,} ids", f"{ids:,}")
    if not 1 <= layers <= MOST_LAYERS:
        raise _refusal(path, f"1 to {MOST_LAYERS:,} layers", f"{layers:,}")


def _read_npy(path: Path, top_k: int) -> Iterator[tuple[str, Any]]:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        cause = "pickled objects, which are never loaded"
        if "Python objects" not in str(error):
            cause = f"a truncated or damaged file ({str(error)[:200]!r})"
        raise _refusal(path, "an array of ids", cause) from None
    if ids.dtype.kind not in "iuf":
        raise _refusal(path, "integer ids", repr(str(ids.dtype)))
    _check_totals(path, _layer_count(path, "", list(ids.shape), top_k), ids.size)
    yield from ((str(index), layer) for index, layer in enumerate(ids.reshape(-1, *ids.shape[-2:])))


def _open_safetensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        cause = f"a truncated or damaged file ({str(error)[:200]!r})"
        raise _refusal(path, "safetensors", cause) from None


def _read_safetensors(path: Path, top_k: int) -> Iterator[tuple[str, Any]]:
    """Float tensors, such as the routing weights, are passed over."""
    with _open_safetensors(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        sizes = {name: v.get_shape() for name, v in views.items() if v.get_dtype() in _INTEGERS}
        if not sizes:
            raise _refusal(path, "integer ids", f"none among its {len(views)} tensors")
        count = sum(_layer_count(path, f" in {name!r}", sizes[name], top_k) for name in sizes)
        _check_totals(path, count, sum(int(np.prod(size)) for size in sizes.values()))
        for name in sizes:
            ids = file.get_tensor(name)
            if ids.ndim == 2:
                yield name, ids
            else:
                yield from ((f"{name}[{index}]", layer) for index, layer in enumerate(ids))


def _checked(path: Path, name: str, ids: Any, shape: Shape) -> Tensor:
    """A buffer would skip an id from E up, but here it is likelier that E is wrong."""
    ids = ids.reshape(-1, shape.top_k)

    def refuse(expected: str, wrong: Any) -> None:
        if wrong.any():
            token, pick = divmod(int(wrong.argmax()), shape.top_k)
            raise _refusal(path, expected, f"{ids[token, pick]} at token {token} of layer {name!r}")

    if ids.dtype.kind == "f":
        refuse("integer ids, not weights or logits", ~np.isfinite(ids) | (ids != np.floor(ids)))
    refuse(f"ids below E = {shape.experts}, counted from 0", ids >= shape.experts)
    narrow = np.full(ids.shape, -1, np.int16)
    np.copyto(narrow, ids, casting="unsafe", where=ids >= 0)
    return torch.from_numpy(narrow)


def _natural(name: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
