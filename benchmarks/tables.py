"""Prints the JSON files of ``evenmoe bench`` as Markdown tables, and draws their speed-ups.

A cell that is in several files is taken from the last.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Cell = dict[str, Any]

OURS, BEST_PEER, RECORDED = "evenmoe", "best peer", "recorded"
TIE = 0.05
TITLES = {
    "layer": "Forward",
    "backward": "Forward and backward",
    "host": "Host time",
    "model": "In a transformers model",
    "align": "align_block_size",
    "shuffle": "Shuffles",
}
FORMAT_NAMES = {"mxfp4": "MXFP4", "fp8_block": "fp8"}
MARKERS = "osD^vP*X"


class Section(NamedTuple):
    """What the cells of a table share."""

    suite: str
    device: str
    format: str
    skewed: bool


def read(paths: Sequence[Path]) -> dict[Section, list[Cell]]:
    sections: dict[Section, dict[tuple[str, str], Cell]] = defaultdict(dict)
    for path in paths:
        document = json.loads(path.read_text())
        setting = document.get("setting", {})
        if setting.get("suite") not in TITLES:
            raise ValueError(f"expected {path} to hold results of one of {', '.join(TITLES)}")
        for cell in document["cells"]:
            format = FORMAT_NAMES.get(cell["format"], cell["format"] or setting["dtype"])
            if cell["format"] and setting["dtype"] != "bfloat16":
                format += f", {setting['dtype']}"
            skewed = cell["details"].get("skew") is not None
            section = Section(setting["suite"], setting["device"], format, skewed)
            sections[section][cell["group"], cell["label"]] = cell
    return {section: list(cells.values()) for section, cells in sections.items()}


def valid_us(cell: Cell, name: str) -> float | None:
    result = cell["results"].get(name)
    return result["us"] if result and result["status"] == "ok" else None


def speed_up(cell: Cell) -> float | None:
    ours, best = valid_us(cell, OURS), valid_us(cell, BEST_PEER)
    return best / ours if ours and best else None


def number(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def entry(section: Section, cell: Cell, name: str) -> str:
    result = cell["results"].get(name, {"status": "skipped"})
    if result["status"] != "ok":
        return "" if result["status"] == "skipped" else str(result["status"])
    if section.suite == "model":
        return number(cell["details"]["tokens_per_second"][name])
    return number(result["us"]) + (f" ({result['note']})" if name == RECORDED else "")


def columns(section: Section, cells: list[Cell]) -> dict[str, list[str]]:
    """All that any cell has something for."""

    def ratio(cell: Cell) -> str:
        if not (value := speed_up(cell)):
            return ""
        return f"**{value:.2f}**" if 1 / value > 1 + TIE else f"{value:.2f}"

    names = dict.fromkeys(name for cell in cells for name in cell["results"] if name != BEST_PEER)
    texts = {
        "Case": [cell["group"].removeprefix(f"{cell['format']} ") for cell in cells],
        "T": [f"{int(cell['label'].removeprefix('T=')):,}" for cell in cells],
        "maxvio reached": [f"{c['details']['maxvio']:.1f}" for c in cells if section.skewed],
        "Floor": [number(cell["floor_us"]) if cell["floor_us"] else "" for cell in cells],
        **{
            name: [entry(section, cell, name) for cell in cells]
            for name in sorted(names, key=lambda name: name == RECORDED)
        },
        "Speed-up": list(map(ratio, cells)),
    }
    return {heading: column for heading, column in texts.items() if any(column)}


def table(section: Section, cells: list[Cell]) -> Iterator[str]:
    format = "" if section.suite == "align" else f", {section.format}"
    yield f"### {TITLES[section.suite]}{format}{', skewed routing' if section.skewed else ''}\n"
    yield f"{section.device}, in {'tokens a second' if section.suite == 'model' else 'µs'}.\n"
    texts = columns(section, cells)
    yield f"| {' | '.join(texts)} |"
    yield f"|---|{'--:|' * (len(texts) - 1)}"
    for row in zip(*texts.values(), strict=True):
        yield f"| {' | '.join(row)} |"
    if ratios := [ratio for cell in cells if (ratio := speed_up(cell))]:
        behind = sum(1 / ratio > 1 + TIE for ratio in ratios)
        yield (
            f"\nSpeed-up over the best peer: geometric mean {geometric_mean(ratios):.2f}, lowest"
            f" {min(ratios):.2f}. More than {TIE:.0%} behind: {behind} of {len(ratios)} cells."
        )
    yield ""


def chart(sections: dict[Section, list[Cell]], path: Path) -> None:
    """A panel for each format of the forward pass, and a line for each shape."""
    panels = {
        section: compared
        for section, cells in sections.items()
        if section.suite == "layer" and not section.skewed
        if (compared := list(filter(speed_up, cells)))
    }
    if not panels:
        raise ValueError("expected forward results with a peer for --chart, got none")
    every = [cell for cells in panels.values() for cell in cells]
    shapes = list(dict.fromkeys(cell["details"]["name"] for cell in every))
    tokens = sorted({cell["details"]["tokens"] for cell in every})
    figure = Figure(figsize=(max(5, 2.9 * len(panels)), 3), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    lines = {}
    for axis, (section, cells) in zip(axes, panels.items(), strict=True):
        axis.axhline(1, color="0.3", linewidth=0.9)
        for index, shape in enumerate(shapes):
            points = sorted(
                (tokens.index(cell["details"]["tokens"]), speed_up(cell))
                for cell in cells
                if cell["details"]["name"] == shape
            )
            if points:
                style = f"C{index % 10}{MARKERS[index % len(MARKERS)]}-"
                (lines[shape],) = axis.plot(*zip(*points, strict=True), style, markersize=4)
        mean = geometric_mean(filter(None, map(speed_up, cells)))
        axis.set_title(f"{section.format}: geometric mean {mean:.2f}", fontsize="medium")
        axis.set_xticks(range(len(tokens)), [f"{count:,}" for count in tokens])
        axis.set_xlabel("tokens")
        axis.margins(x=0.1)
        axis.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.grid(axis="y", color="0.9")
        axis.tick_params(length=0, labelsize="small")
        axis.spines[:].set_visible(False)
    axes[0].set_ylabel("speed-up over the best peer")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The same results then give the same file.
    with mpl.rc_context({"svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to write the chart")
    arguments = parser.parse_args()
    try:
        sections = read(arguments.results)
        if arguments.chart:
            chart(sections, arguments.chart)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for section, cells in sections.items():
        print(*table(section, cells), sep="\n")


if __name__ == "__main__":
    main()
