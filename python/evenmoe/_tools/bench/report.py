"""Runs a suite with a progress bar, and presents its cells as a table and as JSON."""

from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table

from evenmoe._tools.bench.suite import OURS, Cell, Suite
from evenmoe._tools.output import new_console, plain, save_json


def run(suite: Suite, json_path: Path, plot_path: Path) -> bool:
    """False if evenmoe failed or gave a wrong result."""
    console = new_console(wide=True)
    setting: dict[str, object] = {}
    cells: list[Cell] = []
    _save(json_path, setting, cells)  # A bad path should fail before the work, not after.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("preparing", total=len(suite))
            setting = suite.prepare()
            progress.update(task, description="timing")
            for cell in suite.cells():
                cells.append(cell)
                _save(json_path, setting, cells)
                progress.advance(task)
    finally:
        if cells:
            console.print(", ".join(f"{name} {value}" for name, value in setting.items()))
            console.print(_table(cells))
            notes = dict.fromkeys(cell.note for cell in cells if cell.note)
            console.print(*notes, *_problems(cells), sep="\n", end="\n")

    from evenmoe._tools.bench import plot  # matplotlib is slow to import.

    plot.save(cells, f"{setting['device']}, {setting['dtype']}", plot_path)
    console.print(plain(f"Wrote {json_path} and {plot_path}"))
    ours = (
        result for cell in cells for name, result in cell.results.items() if name.startswith(OURS)
    )
    return all(result.status in ("ok", "skipped") for result in ours)


def _ratios(cells: list[Cell]) -> dict[str, float]:
    """For each contender but the first, the geometric mean over the cells where both ran."""
    means = {}
    for name in list(cells[0].results)[1:] if cells else []:
        if ratios := [ratio for cell in cells if (ratio := cell.ratio(name))]:
            means[name] = geometric_mean(ratios)
    return means


def _ratios_by_format(cells: list[Cell]) -> dict[str, dict[str, float]]:
    formats = dict.fromkeys(cell.format for cell in cells)
    return {name: _ratios([cell for cell in cells if cell.format == name]) for name in formats}


def _save(path: Path, setting: dict[str, object], cells: list[Cell]) -> None:
    document = {
        "setting": setting,
        "cells": list(map(asdict, cells)),
        "geometric_mean": _ratios(cells),
        "geometric_mean_by_format": _ratios_by_format(cells),
    }
    save_json(path, document)


def _table(cells: list[Cell]) -> Table:
    names = list(cells[0].results)
    floor = ["floor"] if any(cell.floor_us for cell in cells) else []
    numbers = (Column(name, justify="right", overflow="fold") for name in (*floor, *names))
    table = Table(
        "", "", *numbers, box=box.SIMPLE_HEAD, caption=f"Microseconds; (times {names[0]}'s)"
    )
    for cell in cells:
        texts = [f"{cell.floor_us:,.1f}" if cell.floor_us else ""] * len(floor)
        for name, result in cell.results.items():
            text = f"{result.valid_us:,.1f}" if result.valid_us else result.status
            ratio = cell.ratio(name) if name != names[0] else None
            texts.append(f"{text} ({ratio:.2f})" if ratio else text)
        table.add_row(cell.group, cell.label, *texts)
    for format, means in _ratios_by_format(cells).items():
        if means:
            texts = [f"({means[name]:.2f})" if name in means else "" for name in floor + names]
            table.add_row("geometric mean", format, *texts, style="bold")
    return table


def _problems(cells: list[Cell]) -> list[str]:
    """One line for each distinct reason why a measurement is missing."""
    places: dict[str, list[str]] = {}
    for cell in cells:
        for name, result in cell.results.items():
            if result.status != "ok":
                reason = f"{name} {result.status}: {result.note}"
                places.setdefault(reason, []).append(f"{cell.group} {cell.label}")
    return [f"{reason} ({', '.join(where)})" for reason, where in places.items()]
