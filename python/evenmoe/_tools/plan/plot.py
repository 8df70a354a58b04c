"""A row of panels for each cluster: the ranks' loads, and where a step's time goes."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from evenmoe._tools.plan import table
from evenmoe._tools.plan.estimate import Record
from evenmoe._tools.plan.model import BALANCES, PHASES

# In the order of drawing. Each shows through the next, since plans often coincide.
_LINES = {"off": ("#e69f70", "-", 4.5), "auto": ("#007a59", "-", 1.8), "exact": ("k", ":", 1.8)}
_BARS = {"multiply": "#4477aa", "tokens": "#99ccee", "copies": "#ddaa33"}


def save(setting: Record, clusters: list[Record], path: Path) -> None:
    figure = Figure(figsize=(11, 0.9 + 3 * len(clusters)), layout="constrained")
    lines = table.describe(setting)
    title = f"Estimates for {lines['routing'][-80:]}\n{lines['layer']}\n"
    figure.suptitle(f"{title}{lines['rank']}; {lines['links']}", fontsize=10, parse_math=False)
    panels = figure.subplots(len(clusters), 2, squeeze=False)
    for cluster, (left, right) in zip(clusters, panels, strict=True):
        _draw_rows(left, cluster)
        _draw_times(right, cluster)
        for panel in (left, right):
            panel.spines[["top", "right"]].set_visible(False)
        left.spines["left"].set_position(("outward", 6))  # Or it would hide the busiest rank.
    figure.savefig(path, dpi=130)


def _draw_rows(panel: Axes, cluster: Record) -> None:
    """Each step's ranks are sorted before the mean, since the busiest differs from step to step."""
    edges = [place + 0.5 for place in range(cluster["ranks"] + 1)]
    for balance, (color, style, width) in _LINES.items():
        steps = [sorted(step[balance]["rows"], reverse=True) for step in cluster["steps"]]
        rows = [sum(own) / len(own) for own in zip(*steps, strict=True)]
        panel.stairs(rows, edges, baseline=None, label=balance, color=color, ls=style, lw=width)
    panel.set_ylim(0, 1.25 * cluster["off"]["figures"]["most_rows"])
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panel.yaxis.set_major_formatter(StrMethodFormatter("{x:,.8g}"))
    panel.set(xlabel="ranks, busiest first", ylabel="rows", xlim=(edges[0], edges[-1]))
    panel.set_title(table.heading(cluster), fontsize=10)
    panel.legend(frameon=False, ncols=3, loc="upper right")


def _draw_times(panel: Axes, cluster: Record) -> None:
    ends = [0.0] * len(BALANCES)
    for phase in PHASES:
        times = [cluster[balance]["figures"][f"{phase}_seconds"] * 1e3 for balance in BALANCES]
        bars = panel.barh(BALANCES, times, 0.65, left=ends, label=phase, color=_BARS[phase])
        ends = [end + time for end, time in zip(ends, times, strict=True)]
    panel.bar_label(bars, [f"{end:,.4g}" for end in ends], padding=3)
    panel.set(xlabel="estimated step (ms)", xlim=(0, 1.12 * max(ends)), ylim=(2.5, -1.1))
    panel.set_title(table.verdict(cluster).replace(": ", ":\n"), fontsize=10)
    panel.legend(frameon=False, ncols=3, loc="upper right")
