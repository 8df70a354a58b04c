"""Traces as CSV: a token a row, a pick a column. No column that may name the layer is dropped."""

import csv
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SAMPLE_LINES = 200  # Titles and comments end within these.
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_MISSING = re.compile(r"|-|nan?|<na>|n/a|null|none|#[a-z/0]+[!?]?")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?($|[,;\t|]))")  # A spreadsheet's #N/A is a bad cell.
_SUFFIX = r"s?([ _.-]?(id|idx|index|name|no\.?|nr\.?|num|number|#))?"
_LAYER = re.compile(f"[a-z _.-]*layer{_SUFFIX}")
_ROW_NUMBER = re.compile(f"|id|idx|unnamed.*|(index|row){_SUFFIX}")
_PASSED_OVER = re.compile(
    "(token|step|pos|position|batch|seq|sequence|sample|rank|request|prompt|word|text)"
    rf"{_SUFFIX}|.*(weight|score|prob|logit).*|w[ _]?\d+"
)
_HINT = "name it with --layer-column if it tells layers apart, or else with --ignore-columns"


class TraceError(Exception):
    """What was expected, and what came."""


class Choices(NamedTuple):
    """The user's. Each is a column's name, or its place: @1 is the first."""

    layer: str | None = None
    ignored: Sequence[str] = ()


def read(
    path: Path, top_k: int, max_layers: int, choices: Choices, notes: list[str]
) -> dict[str, Any]:
    """Each layer's ids, token after token."""
    with path.open(encoding="utf-8-sig") as file:
        sample = list(islice(file, _SAMPLE_LINES))
        separator = _separator([line for line in sample if line.strip() and line[0] != "#"])
        header, start, width = _find_header(list(_rows(sample, separator)), top_k, notes)
        names, ids, layer, row_numbers = _choose(header, width, top_k, choices, notes)

        layers: dict[str, array[int]] = defaultdict(lambda: array("i"))
        spellings: dict[str, str] = {}  # Each layer goes by the first.
        latest: dict[tuple[str, int], int] = {}
        for line, cells in _rows(chain(sample, file), separator):
            if line < start or _COMMENT.match(cells[0]):
                if line > start and layer is None and "layer" in "".join(cells).lower():
                    raise TraceError("its layers in a column", f"a comment on one on line {line}")
                continue
            if len(cells) != width:
                rule = f"{width} cells a row, as on line {start}"
                raise TraceError(rule, f"{len(cells)} on line {line}")
            name = "0" if layer is None else _layer_name(cells[layer], line)
            name = spellings.setdefault(name.casefold().replace(" ", ""), name)
            for at in row_numbers:  # Their names say nothing, so their values must.
                number = int(cells[at]) if cells[at].isdecimal() else -1
                if number <= latest.get((name, at), -1):
                    got = f"{cells[at][:40]!r} on line {line}: {_HINT}"
                    raise TraceError(f"rising row numbers in column {names[at]}", got)
                latest[name, at] = number
            try:
                layers[name] += array("i", [int(cells[at]) for at in ids])
            except (ValueError, OverflowError):
                layers[name].extend(_whole(cells[at], line, at) for at in ids)
            if len(layers) > max_layers:
                raise TraceError(f"at most {max_layers:,} layers", f"more by line {line}")
    return {name: np.frombuffer(own, np.int32) for name, own in layers.items()}


def _separator(lines: list[str]) -> str:
    """That which most lines have. A comma comes after those that allow decimal commas."""
    counts = {mark: sum(mark in line for line in lines) for mark in ";\t|,"}
    return max(counts, key=counts.__getitem__) if 2 * max(counts.values()) >= len(lines) else " "


def _rows(lines: Any, separator: str) -> Iterator[tuple[int, list[str]]]:
    """With their line numbers, and without the empty cells with which spreadsheets fill a row."""
    stripped = (line.strip(" \n") for line in lines)
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _find_header(
    rows: list[tuple[int, list[str]]], top_k: int, notes: list[str]
) -> tuple[list[str] | None, int, int]:
    """The header if there is one, and the first token's line and number of cells."""

    def numbers(cells: list[str]) -> list[str]:
        found = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell.strip())]
        return [] if _COMMENT.match(cells[0]) else found

    counting = [[*map(str, range(first, first + top_k))] for first in (0, 1)]
    for index, (_, cells) in enumerate(rows):
        found, following = numbers(cells), numbers(rows[min(index + 1, len(rows) - 1)][1])
        # pandas names columns 0, 1 and so on, after the name of its index.
        if found and not (found in counting and len(following) > len(found) < len(cells)):
            break
    else:
        raise TraceError("rows of expert ids", f"none in its first {_SAMPLE_LINES} lines")
    line = rows[index][0]
    if index == 0:
        if top_k > 1 and found in counting:
            span = f"counts from {found[0]} to {found[-1]}, and is read as a token"
            notes.append(f"Line {line} {span}. If it is a header, delete it.")
        return None, line, len(cells)
    notes.append(f"The trace's ids start on line {line}.")
    first, *rest = rows[index - 1][1]  # numpy writes its header as a comment.
    header = rest if first == "#" else [first.lstrip("# "), *rest]
    fits = len(header) == len(cells) or (len(header) > len(cells) and first[:1] != "#")
    return header[: len(cells)] if fits else None, line, len(cells)


def _choose(
    header: list[str] | None, width: int, top_k: int, asked: Choices, notes: list[str]
) -> tuple[list[str], list[int], int | None, list[int]]:
    """The columns' names, and which hold the ids, the layer, and row numbers."""
    cells = header or [""] * width
    keys = [" ".join(cell.lower().split()) for cell in cells]
    names = [repr(cell.strip()[:40]) if keys[at] else f"@{at + 1}" for at, cell in enumerate(cells)]

    def find(option: str, name: str) -> int:
        if keys.count(key := " ".join(name.lower().split())) == 1:
            return keys.index(key)
        if name in (places := [f"@{at + 1}" for at in range(width)]):
            return places.index(name)
        got = f"{keys.count(key) or 'none'} of that name among its {width}"
        raise TraceError(f"one column {name[:40]!r}, as {option} says", got)

    layer = None if asked.layer is None else find("--layer-column", asked.layer)
    settled = {layer, *(find("--ignore-columns", name) for name in asked.ignored)}
    rest, row_numbers = [at for at in range(width) if at not in settled], []
    if header is not None:
        layers = [at for at in rest if _LAYER.fullmatch(keys[at])]
        if layer is None and len(layers) == 1:
            rest.remove(layer := layers.pop())
        row_numbers = [at for at in rest if _ROW_NUMBER.fullmatch(keys[at])]
        rest = [at for at in rest if at not in row_numbers and not _PASSED_OVER.fullmatch(keys[at])]
        others = [at for at in rest if "expert" not in keys[at]]
        if doubtful := layers or (others if len(others) < len(rest) else []):
            raise TraceError("only columns that are understood", f"{names[doubtful[0]]}: {_HINT}")
    if len(rest) != top_k:
        got = f"{len(rest)}: [{', '.join(names[at] for at in rest[:40])}]"
        hint = f". If one holds no ids, {_HINT}" * (len(rest) > top_k)
        raise TraceError(f"K = {top_k} columns of ids, with a token a row", got + hint)
    if layer is not None:
        notes.append(f"Column {names[layer]} names the layer.")
    if unused := [name for at, name in enumerate(names) if at not in (*rest, layer)]:
        notes.append(f"Columns passed over: {', '.join(unused[:40])}.")
    return names, rest, layer, row_numbers


def _layer_name(cell: str, line: int) -> str:
    """The same for all spellings of a number."""
    name = " ".join(cell.split())
    if _NUMBER.fullmatch(name):
        return f"{float(name.replace(',', '.')):.15g}"
    if _MISSING.fullmatch(name.lower()) or not name.isprintable():
        raise TraceError("a layer's name or number in each row", f"{name[:40]!r} on line {line}")
    return name


def _whole(cell: str, line: int, column: int) -> int:
    """Takes 3.0, 3,0 and 3e+00 for 3."""
    if _NUMBER.fullmatch(cell := cell.strip()):
        value = float(cell.replace(",", "."))
        if value.is_integer() and value < 2**31:
            return max(int(value), -1)
    raise TraceError("integer ids", f"{cell[:40]!r} on line {line}, column {column + 1}")
