"""Reads routing traces. The format is told from the first bytes, and nothing is unpickled."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from torch import Tensor

from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.plan import trace_csv
from evenmoe._tools.plan.trace_columns import Choices

SHAPE_KEY = "evenmoe.shape"  # In a recorded trace's metadata: "H,I,E,K".
MAX_IDS = 2**30
MAX_LAYERS = 4096
MAX_CSV_BYTES = 2 * MAX_IDS  # An id takes a digit and a separator.
AXES = ("layers", "tokens", "k")
_DEEPEST_MODEL = 256  # In MoE layers, generously. A longer axis counts tokens.
_FORMATS = ".npy, .safetensors or CSV"
_REFUSED = {
    rb"PK\x03\x04": "a zip archive (.pt, .npz or .xlsx)",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded",
    rb"\x1f\x8b": "a gzip archive",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_NO_CHOICES = Choices()
_INTEGERS = {"I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64"}


class Trace(NamedTuple):
    layers: dict[str, Tensor]  # int16 [T, K], with -1 for a skipped pick.
    notes: list[str]


def recorded_shape(path: Path) -> str | None:
    if _format(path) != "safetensors":
        return None
    with _open_safetensors(path) as file:
        return (file.metadata() or {}).get(SHAPE_KEY)


def read(
    path: Path, shape: Shape, axes: Sequence[str] = (), columns: Choices = _NO_CHOICES
) -> Trace:
    """``axes`` says what each of an array's axes counts, as one of AXES."""
    notes: list[str] = []
    arrays: Iterator[tuple[str, Any]]
    format = _format(path)
    if axes if format == "csv" else columns != _NO_CHOICES:
        rule = (
            "an array, since --axes is given" if format == "csv" else "CSV, since columns are named"
        )
        raise _refusal(path, rule, format)
    match format:
        case "npy":
            arrays = _read_npy(path, _Axes(path, shape.top_k, axes, notes))
        case "safetensors":
            arrays = _read_safetensors(path, _Axes(path, shape.top_k, axes, notes), notes)
        case _:
            if (size := path.stat().st_size) > MAX_CSV_BYTES:
                raise _refusal(path, f"at most {MAX_CSV_BYTES:,} bytes of CSV", f"{size:,}")
            found, notes = trace_csv.read(path, shape.top_k, MAX_LAYERS, columns)
            arrays = ((name, np.frombuffer(ids, np.int32)) for name, ids in found.items())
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


class _Axes:
    """Tells an array's layers from its tokens: as the user says, or by a clear shape."""

    def __init__(self, path: Path, top_k: int, given: Sequence[str], notes: list[str]) -> None:
        self._path, self._top_k, self._given, self._notes = path, top_k, tuple(given), notes

    def count_layers(self, sizes: list[int], where: str = "") -> int:
        axes = self._of(sizes, where)
        if len(sizes) == 3 and not self._given:
            self._notes.append(f"{sizes}{where} is read as --axes {','.join(axes)}.")
        return sizes[axes.index("layers")] if "layers" in axes else 1

    def split(self, ids: Any) -> Iterator[tuple[int | None, Any]]:
        """Each layer's index, if there is such an axis, and its ids with K last."""
        axes = self._of(list(ids.shape))
        if "layers" not in axes:
            return iter([(None, np.moveaxis(ids, axes.index("k"), -1))])
        return enumerate(np.moveaxis(ids, (axes.index("layers"), axes.index("k")), (0, -1)))

    def _of(self, sizes: list[int], where: str = "") -> tuple[str, ...]:
        axes, top_k, got = self._given, self._top_k, f"{sizes}{where}"
        if axes:
            if len(sizes) != len(axes) or sizes[axes.index("k")] != top_k or 0 in sizes:
                raise _refusal(self._path, f"ids by --axes {','.join(axes)}, with K = {top_k}", got)
            return axes
        if len(sizes) not in (2, 3) or sizes[-1] != top_k or 0 in sizes:
            rule = f"[tokens, K] ids, or those with an axis of layers, or --axes, with K = {top_k}"
            raise _refusal(self._path, rule, got)
        if len(sizes) == 2:
            return "tokens", "k"
        few, many = sorted(sizes[:2])
        k_is_last = sizes[1] != top_k or top_k == 1  # Or else the last could count the layers.
        if k_is_last and (few == 1 or few <= _DEEPEST_MODEL < many):
            return ("layers", "tokens", "k") if sizes[0] == few else ("tokens", "layers", "k")
        raise ValueError(
            f"{str(self._path)!r} holds {got}: which axis counts the layers? For axis 0, pass"
            " --axes layers,tokens,k; for axis 1, as vLLM records them, --axes tokens,layers,k"
        )


def _check_totals(path: Path, layers: int, ids: int) -> None:
    if ids > MAX_IDS:
        raise _refusal(path, f"at most {MAX_IDS:,} ids", f"{ids:,}")
    if not 1 <= layers <= MAX_LAYERS:
        raise _refusal(path, f"1 to {MAX_LAYERS:,} layers", f"{layers:,}")


def _read_npy(path: Path, axes: _Axes) -> Iterator[tuple[str, Any]]:
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        cause = "pickled objects, which are never loaded"
        if "Python objects" not in str(error):
            cause = f"a truncated or damaged file ({str(error)[:200]!r})"
        raise _refusal(path, "an array of ids", cause) from None
    if ids.dtype.kind not in "iuf":
        raise _refusal(path, "integer ids", repr(str(ids.dtype)))
    _check_totals(path, axes.count_layers(list(ids.shape)), ids.size)
    yield from ((str(index or 0), layer) for index, layer in axes.split(ids))


def _open_safetensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        cause = f"a truncated or damaged file ({str(error)[:200]!r})"
        raise _refusal(path, "safetensors", cause) from None


def _read_safetensors(path: Path, axes: _Axes, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """Float tensors, such as the routing weights, are passed over."""
    with _open_safetensors(path) as file:
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        sizes = {name: v.get_shape() for name, v in views.items() if v.get_dtype() in _INTEGERS}
        if not sizes:
            raise _refusal(path, "integer ids", f"none among its {len(views)} tensors")
        if others := [repr(name) for name in views if name not in sizes]:
            notes.append(f"Tensors passed over, as they hold no integers: {', '.join(others[:8])}.")
        count = sum(axes.count_layers(sizes[name], f" in {name!r}") for name in sizes)
        _check_totals(path, count, sum(int(np.prod(size)) for size in sizes.values()))
        for name in sizes:
            for index, layer in axes.split(file.get_tensor(name)):
                yield name if index is None else f"{name}[{index}]", layer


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
