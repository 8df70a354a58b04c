import math
from pathlib import Path

from matplotlib.figure import Figure

from evenmoe._tools.bench.suite import BEST_PEER, Cell

_MAX_COLUMNS = 4


def _floor_us(cell: Cell) -> float:
    """Or, where a suite has none, the fastest contender's time."""
    return cell.floor_us or min(us for result in cell.results.values() if (us := result.valid_us))


def save(cells: list[Cell], title: str, path: Path) -> None:
    """One panel for each group of cells; a bar is the floor's share of a contender's time."""
    groups = list(dict.fromkeys(cell.group for cell in cells))
    names = [name for name in cells[0].results if name != BEST_PEER]
    columns, rows = min(len(groups), _MAX_COLUMNS), math.ceil(len(groups) / _MAX_COLUMNS)
    figure = Figure(figsize=(max(7, 3.6 * columns), 0.8 + 3 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for unused in panels[len(groups) :]:
        unused.remove()
    width = 0.8 / len(names)
    for group, panel in zip(groups, panels, strict=False):
        own = [cell for cell in cells if cell.group == group]
        for index, name in enumerate(names):
            shares = [
                100 * _floor_us(cell) / us if (us := cell.results[name].valid_us) else 0
                for cell in own
            ]
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(own))]
            panel.bar(places, shares, width, label=name)
        panel.axhline(100, color="gray", linewidth=0.8, linestyle="--")
        panel.set_xticks(range(len(own)), [cell.label for cell in own], fontsize="small")
        panel.set_title(group)
        panel.spines[["top", "right"]].set_visible(False)
    mark = "floor" if any(cell.floor_us for cell in cells) else "fastest"
    panels[0].set_ylabel(f"{mark} / time, % (higher is faster)")
    figure.suptitle(title)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
