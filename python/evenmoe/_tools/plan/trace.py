"""Reads routing traces. A file's suffix says its format, and nothing is unpickled."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from evenmoe._checkpoint import TRACE_SHAPE_KEY, shown
from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.plan import trace_csv
from evenmoe._tools.plan.trace_csv import Choices, TraceError

MAX_IDS = 2**30
MAX_LAYERS = 4096
MAX_CSV_BYTES = 2 * MAX_IDS  # An id takes a digit and a separator.
AXES = ("layers", "tokens", "k")
_DEEPEST_MODEL = 256  # In MoE layers, generously. A longer axis counts tokens.
_NO_CHOICES = Choices()
_UNREADABLE = (ValueError, OverflowError, SyntaxError, TokenError, SafetensorError, csv.Error)


class Trace(NamedTuple):
    layers: dict[str, Tensor]  # int16 [T, K], with -1 for a skipped pick.
    notes: list[str]


def recorded_shape(path: Path) -> str | None:
    with _reading(path) as suffix:
        if suffix != ".safetensors":
            return None
        return (safe_open(path, "numpy").metadata() or {}).get(TRACE_SHAPE_KEY)


def read(
    path: Path, shape: Shape, axes: Sequence[str] = (), columns: Choices = _NO_CHOICES
) -> Trace:
    """``axes`` says what each of an array's axes counts, as one of AXES."""
    notes: list[str] = []
    with _reading(path) as suffix:
        if suffix:
            if columns != _NO_CHOICES:
                raise TraceError("CSV, since columns are named", suffix)
            found = dict(_read_arrays(path, suffix, shape.top_k, tuple(axes), notes))
        elif axes:
            raise TraceError("an array, since --axes is given", "CSV")
        elif (size := path.stat().st_size) > MAX_CSV_BYTES:
            raise TraceError(f"at most {MAX_CSV_BYTES:,} bytes of CSV", f"{size:,}")
        else:
            found = trace_csv.read(path, shape.top_k, MAX_LAYERS, columns, notes)
        layers = {name: _checked(name, found[name], shape) for name in sorted(found, key=_natural)}
        if (highest := max(int(ids.max()) for ids in layers.values())) < 0:
            raise TraceError("some picks", "only negative ids, which are skipped")
    if highest < shape.experts * 3 // 4:
        notes.append(f"No id is above {highest}, yet E is {shape.experts}. Is --shape the model's?")
    return Trace(layers, notes)


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Gives an array's suffix, or "" for CSV, and puts the file's name into errors."""
    if not path.is_file():
        got = "a folder, pipe or device" if path.exists() else "no such file"
        raise ValueError(f"expected {str(path)!r} to be a regular file, got {got}")
    suffix = path.suffix.lower() if path.suffix.lower() in (".npy", ".safetensors") else ""
    try:
        yield suffix
    except (TraceError, *_UNREADABLE) as error:
        format = (
            f"the {suffix} format" if suffix else "CSV in UTF-8, or end in .npy or .safetensors"
        )
        expected, got = error.args if isinstance(error, TraceError) else (format, shown(str(error)))
        raise ValueError(f"expected {str(path)!r} to hold {expected}, got {got}") from None


def _read_arrays(
    path: Path, suffix: str, top_k: int, given: tuple[str, ...], notes: list[str]
) -> Iterator[tuple[str, Any]]:
    """Each layer's name, and its ids with K last. Sizes are checked before anything is read."""
    if suffix == ".npy":
        mapped = np.lib.format.open_memmap(path, mode="r")
        sizes, load = {"": list(mapped.shape)}, {"": mapped}.__getitem__
    else:
        file = safe_open(path, "numpy")
        views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        sizes = {name: v.get_shape() for name, v in views.items() if v.get_dtype()[0] in "IU"}
        load = file.get_tensor
        if not sizes:
            raise TraceError("integer ids", f"none among its {len(views)} tensors")
        if others := [repr(name) for name in views if name not in sizes]:  # Such as the weights.
            notes.append(f"Tensors passed over, as they hold no integers: {', '.join(others[:8])}.")
    axes = {name: _axes(name, size, top_k, given, notes) for name, size in sizes.items()}
    if (count := sum(int(np.prod(size)) for size in sizes.values())) > MAX_IDS:
        raise TraceError(f"at most {MAX_IDS:,} ids", f"{count:,}")
    count = sum(dict(zip(axes[n], sizes[n], strict=True)).get("layers", 1) for n in sizes)
    if count > MAX_LAYERS:
        raise TraceError(f"1 to {MAX_LAYERS:,} layers", f"{count:,}")
    for name, own in axes.items():
        if "layers" not in own:
            yield name or "0", np.moveaxis(load(name), own.index("k"), -1)
            continue
        stack = np.moveaxis(load(name), (own.index("layers"), own.index("k")), (0, -1))
        yield from ((f"{name}[{i}]" if name else str(i), ids) for i, ids in enumerate(stack))


def _axes(
    name: str, sizes: list[int], top_k: int, given: tuple[str, ...], notes: list[str]
) -> tuple[str, ...]:
    """Tells an array's layers from its tokens: as the user says, or by a clear shape."""
    got = f"{sizes} in {name!r}" if name else str(sizes)
    if given:
        if len(sizes) != len(given) or sizes[given.index("k")] != top_k or 0 in sizes:
            raise TraceError(f"ids by --axes {','.join(given)}, with K = {top_k}", got)
        return given
    if len(sizes) not in (2, 3) or sizes[-1] != top_k or 0 in sizes:
        rule = f"[tokens, K] ids, or those with an axis of layers, or --axes, with K = {top_k}"
        raise TraceError(rule, got)
    if len(sizes) == 2:
        return "tokens", "k"
    few, many = sorted(sizes[:2])
    k_is_last = sizes[1] != top_k or top_k == 1  # Or else the last could count the layers.
    if not (k_is_last and (few == 1 or few <= _DEEPEST_MODEL < many)):
        hint = "axis 0, pass --axes layers,tokens,k; for axis 1, as in vLLM, --axes tokens,layers,k"
        raise TraceError("a shape that shows which axis counts the layers", f"{got}. For {hint}")
    axes = AXES if sizes[0] == few else ("tokens", "layers", "k")
    notes.append(f"{got} is read as --axes {','.join(axes)}.")
    return axes


def _checked(name: str, ids: Any, shape: Shape) -> Tensor:
    """A buffer would skip an id from E up, but here it is likelier that E is wrong."""
    if ids.dtype.kind not in "iuf":
        raise TraceError("integer ids", repr(str(ids.dtype)))
    ids = ids.reshape(-1, shape.top_k)

    def refuse(expected: str, wrong: Any) -> None:
        if wrong.any():
            token, pick = divmod(int(wrong.argmax()), shape.top_k)
            raise TraceError(expected, f"{ids[token, pick]} at token {token} of layer {name!r}")

    if ids.dtype.kind == "f":
        refuse("integer ids, not weights or logits", ~np.isfinite(ids) | (ids != np.floor(ids)))
    refuse(f"ids below E = {shape.experts}, counted from 0", ids >= shape.experts)
    narrow = np.full(ids.shape, -1, np.int16)
    np.copyto(narrow, ids, casting="unsafe", where=ids >= 0)
    return torch.from_numpy(narrow)


def _natural(name: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
