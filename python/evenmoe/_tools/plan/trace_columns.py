"""What the columns of a CSV trace mean. One that may tell layers apart is never dropped unasked."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SUFFIX = r"s?([ _.-]?(id|idx|index|name|no\.?|nr\.?|num|number|#))?"
_LAYER = re.compile(f"[a-z _.-]*layer{_SUFFIX}")
_LABEL = re.compile(
    "(token|step|pos|position|batch|seq|sequence|sample|rank|request|prompt|word|text)" + _SUFFIX
)
_ROW_NUMBER = re.compile(f"|id|idx|unnamed.*|(index|row){_SUFFIX}")
_WEIGHT = re.compile(r"weight|score|prob|logit|^w[ _]?\d+$")
HINT = "name it with --layer-column if it tells layers apart, or else with --ignore-columns"


class CsvError(Exception):
    """What was expected, and what came."""


class Choices(NamedTuple):
    """The user's. Each is a column's name, or its place: @1 is the first."""

    layer: str | None = None
    ignored: Sequence[str] = ()


class Columns(NamedTuple):
    names: list[str]  # As they are shown.
    ids: list[int]
    layer: int | None
    row_numbers: list[int]  # Their names say nothing, so their values must.

    def notes(self) -> list[str]:
        unused = [name for at, name in enumerate(self.names) if at not in (*self.ids, self.layer)]
        notes = [] if self.layer is None else [f"Column {self.names[self.layer]} names the layer."]
        return notes + [f"Columns passed over: {', '.join(unused[:40])}."] * bool(unused)


def choose(header: list[str] | None, width: int, line: int, top_k: int, asked: Choices) -> Columns:
    """``line`` is the header's or, if there is none, the first token's."""
    cells = header or [""] * width
    keys = [_key(cell) for cell in cells]
    names = [
        repr(cell.strip()[:40]) if cell.strip() else f"@{at}" for at, cell in enumerate(cells, 1)
    ]
    layer = None if asked.layer is None else _find("--layer-column", asked.layer, keys)
    settled = {layer, *(_find("--ignore-columns", name, keys) for name in asked.ignored)}
    rest = [at for at in range(width) if at not in settled]
    rule = f"K = {top_k} columns of ids, with a token a row"
    if header is None:
        if len(rest) != top_k:
            hint = " (--layer-column and --ignore-columns take @1, @2...)" * (len(rest) > top_k)
            raise CsvError(rule, f"{len(rest)} on line {line}, and no header to choose by{hint}")
        return Columns(names, rest, layer, [])

    layers = [at for at in rest if _LAYER.fullmatch(keys[at])]
    if layer is None and len(layers) == 1:
        rest.remove(layer := layers.pop())
    row_numbers = [at for at in rest if _ROW_NUMBER.fullmatch(keys[at])]
    labels = [at for at in rest if _LABEL.fullmatch(keys[at]) or _WEIGHT.search(keys[at])]
    rest = [at for at in rest if at not in row_numbers + labels]
    ids = _ids({at: keys[at] for at in rest if at not in layers}, top_k)
    if len(ids) != top_k:
        found = f"[{', '.join(names[at] for at in ids[:40])}]"
        hint = f". If one holds no ids, {HINT}" * (len(ids) > top_k)
        raise CsvError(rule, f"{len(ids)} in the header on line {line}: {found}{hint}")
    for at in rest:
        if at not in ids:
            raise CsvError(
                "only columns that are understood", f"{names[at]} on line {line}: {HINT}"
            )
    return Columns(names, ids, layer, row_numbers)


def _key(name: str) -> str:
    return " ".join(name.lower().split())


def _find(option: str, name: str, keys: list[str]) -> int:
    if keys.count(_key(name)) == 1:
        return keys.index(_key(name))
    if re.fullmatch(r"@\d{1,9}", name) and 1 <= int(name[1:]) <= len(keys):
        return int(name[1:]) - 1
    got = f"{keys.count(_key(name)) or 'none'} of that name among its {len(keys)}"
    raise CsvError(f"one column {name[:40]!r}, as {option} says", got)


def _ids(keys: dict[int, str], top_k: int) -> list[int]:
    """Those that say so, or else K that differ only in a number, or else all."""
    if named := [at for at, key in keys.items() if "expert" in key]:
        return named
    series: dict[str, list[int]] = {}
    for at, key in keys.items():
        series.setdefault(re.sub(r"\d+", "0", key), []).append(at)
    whole = [each for each in series.values() if len(each) == top_k]
    return whole[0] if len(whole) == 1 else list(keys)
