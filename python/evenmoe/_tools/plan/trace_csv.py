"""Routing traces as spreadsheets, pandas, R and numpy save them: a token a row, a pick a column."""

import codecs
import csv
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from evenmoe._tools.plan import trace_columns
from evenmoe._tools.plan.trace_columns import Choices, Columns, CsvError

_LONGEST_LINE = 2**16
_SAMPLE_LINES = 200  # From which the separator, the titles and the header are told.
_SEPARATORS = ";\t,| "
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_LIST = re.compile(r"[\[(]\s*-?\d+[,\s]+-?\d")
_MISSING = re.compile(r"|-|nan?|<na>|n/a|null|none|#[a-z/0]+[!?]?", re.IGNORECASE)
_UNDECODED = re.compile(r"\\x[0-9a-f]{2}")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read(
    path: Path, top_k: int, max_layers: int, choices: Choices
) -> tuple[dict[str, "array[int]"], list[str]]:
    """Each layer's ids, token after token, and remarks on what was passed over."""
    with path.open("rb") as binary:
        wide = binary.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Only titles and names can be in a legacy encoding, and their bytes keep them apart.
    with path.open(encoding="utf-16" if wide else "utf-8", errors="backslashreplace") as file:
        try:
            return _parse(_lines(file), top_k, max_layers, choices)
        except CsvError as error:
            expected, got = error.args
            raise ValueError(f"expected {str(path)!r} to hold {expected}, got {got}") from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 2), ""), 1):
        if "\0" in line:
            raise CsvError(
                ".npy, .safetensors or CSV",
                f"binary data on line {number}, or UTF-16 without its byte-order mark",
            )
        if len(line) > _LONGEST_LINE + 1:
            rule = f"lines of at most {_LONGEST_LINE:,} characters"
            raise CsvError(rule, f"more on line {number}")
        yield _visible(line.rstrip("\n"))


def _visible(line: str) -> str:
    """With plain spaces, and without what has no width, such as the marks of joined files."""
    line = line.replace("\\xa0", " ")  # The no-break space of Windows' code pages.
    if line.isascii():
        return line
    return "".join(c for c in re.sub(r"[^\S\t]", " ", line) if unicodedata.category(c) != "Cf")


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
    lines: Iterator[str], top_k: int, max_layers: int, choices: Choices
) -> tuple[dict[str, "array[int]"], list[str]]:
    sample = list(islice(lines, _SAMPLE_LINES))
    separator = max(
        _SEPARATORS, key=lambda mark: sum(len(_numbers(row)) for row in _rows(sample, mark))
    )
    try:
        above, first = _find_data(list(_rows(sample, separator)))
        width = len(first.cells)
        line, header = _find_header(above, width) or (first.line, None)
        columns = trace_columns.choose(header, width, line, top_k, choices)
    except CsvError:
        _refuse_lists(sample)
        raise
    repeated = [row.cells for row in above]

    layers: dict[str, array[int]] = {}
    spellings: dict[str, str] = {}  # Each layer goes by the first.
    row_numbers: dict[str, dict[int, float]] = defaultdict(dict)
    heading = None  # A comment between tokens that speaks of a layer.
    for row in _rows(chain(sample, lines), separator):
        if row.line < first.line or row.cells in repeated:
            continue
        if _is_comment(row):
            heading = row.line if "layer" in "".join(row.cells).lower() else heading
            continue
        if heading and columns.layer is None:
            raise CsvError("its layers in a column", f"a comment on a layer on line {heading}")
        if len(row.cells) != width:
            rule = f"{width} cells a row, as on line {first.line}"
            raise CsvError(rule, f"{len(row.cells)} on line {row.line}")
        name = "0" if columns.layer is None else row.cells[columns.layer]
        if name not in layers:
            name = _layer_name(name, row.line)
            name = spellings.setdefault(name.casefold().replace(" ", ""), name)
        _check_row_numbers(row, columns, row_numbers[name])
        if name not in layers:
            if len(layers) == max_layers:
                raise CsvError(f"at most {max_layers:,} layers", f"more by line {row.line}")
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
    return layers, notes + columns.notes()


def _refuse_lists(sample: list[str]) -> None:
    """Names the likeliest causes of columns that cannot be found."""
    if re.match(r'\s*(\{\s*"|\[\s*[\[{])', "".join(sample[:3])):
        raise CsvError(".npy, .safetensors or CSV", "JSON, or a printed array")
    for number, line in enumerate(sample, 1):
        if _LIST.search(line):
            got = f"a list in brackets on line {number}: {line[:60]!r}"
            raise CsvError("each id in a column of its own", got)


def _find_data(rows: list[_Row]) -> tuple[list[_Row], _Row]:
    """The titles and header, and the first token's row. One with a bad cell is still a token's."""
    kinds = Counter((len(row.cells), len(_numbers(row))) for row in reversed(rows) if _numbers(row))
    if not kinds:
        example = f", only cells such as {rows[-1].cells[0][:40]!r}" if rows else ""
        raise CsvError("rows of expert ids", f"none in its first {_SAMPLE_LINES} lines{example}")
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
    if above and len(above[-1].cells) > width and not _is_comment(above[-1]):
        return _Row(above[-1].line, above[-1].cells[:width])  # Its last columns are empty.
    return None


def _layer_name(cell: str, line: int) -> str:
    """The same for all spellings of a number, and however it is spaced."""
    name = " ".join(cell.split())
    if _NUMBER.fullmatch(name):
        return f"{float(name.replace(',', '.')):.15g}"
    if _MISSING.fullmatch(name) or _NUMBER.fullmatch(_UNDECODED.sub("", name).strip()):
        raise CsvError("a layer's name or number in each row", f"{name[:40]!r} on line {line}")
    return name


def _check_row_numbers(row: _Row, columns: Columns, last: dict[int, float]) -> None:
    """A column without a telling name is a row's number only while it rises within a layer."""
    for index in columns.row_numbers:
        digits = re.sub(r"\D", "", row.cells[index])  # Whatever separates the thousands.
        if not digits or float(digits) <= last.get(index, -1):
            got = f"{row.cells[index][:40]!r} on line {row.line}: {trace_columns.HINT}"
            raise CsvError(f"rising row numbers in column {columns.names[index]}", got)
        last[index] = float(digits)


def _whole(row: _Row, index: int) -> int:
    """Takes 3.0, 3,0 and 3e+00 for 3."""
    cell = row.cells[index].strip()
    if _NUMBER.fullmatch(cell):
        value = float(cell.replace(",", "."))
        if value.is_integer() and value < 2**31:
            return max(int(value), -1)
    raise CsvError("integer ids", f"{cell[:40]!r} on line {row.line}, column {index + 1}")
