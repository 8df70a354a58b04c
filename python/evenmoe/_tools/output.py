"""What the commands print and write."""

import json
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console

_SCHEMA = 1  # Rises if a key of the JSON files goes or changes its meaning, not if one is added.
_UNLIMITED_WIDTH = 1000


def plain(text: str) -> str:
    """With control characters spelt out, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def print_lines(lines: Mapping[str, str]) -> None:
    for label, text in lines.items():
        print(f"{label:9}{plain(text)}")


def new_console(wide: bool = False) -> Console:
    """It shows text as it is spelt. A wide one folds no lines in a file or a pipe."""
    console = Console(highlight=False, markup=False, emoji=False)
    if wide and not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def save_json(path: Path, document: Mapping[str, object], indent: int | None = 2) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"schema": _SCHEMA, **document}, indent=indent)
    path.write_text(text + "\n", encoding="utf-8")
