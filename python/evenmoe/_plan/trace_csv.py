"""Routing traces as spreadsheets, pandas, R and numpy save them: a token a row, a pick a column."""

import codecs
import csv
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

_LONGEST_LINE = 2**16
_SAMPLE_LINES = 200  # From which the separator, the titles and the header are told.
_SEPARATORS = ";\t,| "
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_SUFFIX = r"s?([ _.-]?(id|idx|index|name|no|number))?"
_LAYER = re.compile(f"layer{_SUFFIX}")
_LABEL = re.compile(
    f"|id|idx|unnamed.*|(token|index|step|pos|position|row|batch|seq|sequence|sample|rank){_SUFFIX}"
)
_LIST = re.compile(r"[\[(]\s*-?\d+[,\s]+-?\d")
_WEIGHT = re.compile(r"weight|score|prob|logit|^w[ _]?\d+$")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Columns(NamedTuple):
    width: int
    ids: list[int]
    layer: int | None


class _CsvError(Exception):
    """What was expected, and what came."""


def read(path: Path, top_k: int, most_layers: int) -> tuple[dict[str, "array[int]"], list[str]]:
    """Each layer's ids, token after token, and remarks on what was passed over."""
    with path.open("rb") as binary:
        wide = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Only titles and names can be in a legacy encoding, and their bytes keep them apart.
    with path.open(encoding="utf-16" if wide else "utf-8", errors="backslashreplace") as file:
        try:
            return _parse(_lines(file), top_k, most_layers)
        except _CsvError as error:
            expected, got = error.args
            raise ValueError(f"expected {str(path)!r} to hold {expected}, got {got}") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 2), ""), 1):
        if "\0" in line:
            raise _CsvError(
                ".npy, .safetensors or CSV",
                f"binary data on line {number}, or UTF-16 without its byte-order mark",
            )
        if len(line) > _LONGEST_LINE + 1:
            rule = f"lines of at most {_LONGEST_LINE:,} characters"
            raise _CsvError(rule, f"more on line {number}")
        yield line.lstrip("\ufeff").rstrip("\n")  # Joined files have a mark each.


def _rows(lines: Iterable[str], separator: str) -> Iterator[_Row]:
    """Without blank rows, or the empty cells with which spreadsheets fill a short one."""
    for number, line in enumerate(lines, 1):
        if '"' in line:  # A line at a time, so that a title's stray quote cannot swallow the data.
            cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
        else:
            cells = line.split(None if separator == " " else separator)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield _Row(number, cells)


def _is_comment(row: _Row) -> bool:
    """A spreadsheet's #N/A is a bad cell, not a comment."""
    return row.cells[0].startswith("#") and not re.fullmatch(r"#[A-Z/0]+[!?]?", row.cells[0])


def _numbers(row: _Row) -> list[str]:
    if _is_comment(row):
        return []
    return [cell.strip() for cell in row.cells if _NUMBER.fullmatch(cell.strip())]


def _parse(
    lines: Iterator[str], top_k: int, most_layers: int
) -> tuple[dict[str, "array[int]"], list[str]]:
    sample = list(islice(lines, _SAMPLE_LINES))
    separator = max(
        _SEPARATORS, key=lambda mark: sum(len(_numbers(row)) for row in _rows(sample, mark))
    )
    try:
        above, first = _find_data(list(_rows(sample, separator)))
        columns = _choose_columns(_find_header(above, len(first.cells)), first, top_k)
    except _CsvError:
        _refuse_lists(sample)
        raise
    repeated = [row.cells for row in above]

    layers: dict[str, array[int]] = {}
    for row in _rows(chain(sample, lines), separator):
        if row.line < first.line or row.cells in repeated or _is_comment(row):
            continue
        if len(row.cells) != columns.width:
            rule = f"{columns.width} cells a row, as on line {first.line}"
            raise _CsvError(rule, f"{len(row.cells)} on line {row.line}")
        name = "0" if columns.layer is None else row.cells[columns.layer].strip()
        if name not in layers:
            if len(layers) == most_layers:
                raise _CsvError(f"at most {most_layers:,} layers", f"more by line {row.line}")
            layers[name] = array("i")
        try:
            layers[name] += array("i", [int(row.cells[index]) for index in columns.ids])
        except (ValueError, OverflowError):
            layers[name].extend(_whole(row, index) for index in columns.ids)

    notes = [f"The trace's ids start on line {first.line}."] if above else []
    for start in (0, 1):
        if not above and top_k > 1 and _numbers(first) == [*map(str, range(start, start + top_k))]:
            notes.append(
                f"Line {first.line} counts from {start} to {start + top_k - 1}, and is read as a"
                " token. If it is a header, delete it."
            )
    return layers, notes


def _refuse_lists(sample: list[str]) -> None:
    """Names the likeliest causes of columns that cannot be found."""
    if re.match(r'\s*(\{\s*"|\[\s*[\[{])', "".join(sample[:3])):
        raise _CsvError(".npy, .safetensors or CSV", "JSON, or a printed array")
    for number, line in enumerate(sample, 1):
        if _LIST.search(line):
            got = f"a list in brackets on line {number}: {line[:60]!r}"
            raise _CsvError("each id in a column of its own", got)


def _find_data(rows: list[_Row]) -> tuple[list[_Row], _Row]:
    """The titles and header, and the first token's row. One with a bad cell is still a token's."""
    kinds = Counter((len(row.cells), len(_numbers(row))) for row in reversed(rows) if _numbers(row))
    if not kinds:
        example = f", only cells such as {rows[-1].cells[0][:40]!r}" if rows else ""
        raise _CsvError("rows of expert ids", f"none in its first {_SAMPLE_LINES} lines{example}")
    ((width, count), _), *_ = kinds.most_common()

    def is_data(row: _Row) -> bool:
        numbers = _numbers(row)
        if len(numbers) == len(row.cells) > 1 or (len(row.cells), len(numbers)) == (width, count):
            return True
        numbered = numbers == [*map(str, range(len(numbers)))]  # pandas' names for columns.
        return len(row.cells) == width and 2 * len(numbers) > count and not numbered

    start = next(index for index, row in enumerate(rows) if is_data(row))
    return rows[:start], rows[start]


def _find_header(above: list[_Row], width: int) -> _Row | None:
    for line, (start, *rest) in reversed(above):
        # numpy writes its header as a comment.
        cells = rest if start == "#" and len(rest) == width else [start.lstrip("# "), *rest]
        if len(cells) == width:
            return _Row(line, cells)
    return None


def _choose_columns(header: _Row | None, first: _Row, top_k: int) -> _Columns:
    width, rule = len(first.cells), f"K = {top_k} columns of ids, with a token a row"
    if header is None:
        if width != top_k:
            raise _CsvError(rule, f"{width} on line {first.line}, and no header to choose by")
        return _Columns(width, [*range(width)], None)
    names = [cell.strip().lower() for cell in header.cells]
    layer = next((index for index, name in enumerate(names) if _LAYER.fullmatch(name)), None)
    ids = [
        index
        for index, name in enumerate(names)
        if index != layer and not _LABEL.fullmatch(name) and not _WEIGHT.search(name)
    ]
    if len(ids) > top_k:
        ids = [index for index in ids if "expert" in names[index]] or ids
    if len(ids) != top_k:
        found = [header.cells[index][:40] for index in ids[:40]]
        raise _CsvError(rule, f"{len(ids)} in the header on line {header.line}: {found}")
    return _Columns(width, ids, layer)


def _whole(row: _Row, index: int) -> int:
    """Takes 3.0, 3,0 and 3e+00 for 3."""
    cell = row.cells[index].strip()
    if _NUMBER.fullmatch(cell):
        value = float(cell.replace(",", "."))
        if value.is_integer() and value < 2**31:
            return max(int(value), -1)
    raise _CsvError("integer ids", f"{cell[:40]!r} on line {row.line}, column {index + 1}")
