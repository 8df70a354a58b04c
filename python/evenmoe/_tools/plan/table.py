"""Prints the estimates. Names from files are shown as they are spelt, never as markup."""

from rich import box
from rich.table import Table

from evenmoe._tools.output import new_console, plain, print_lines
from evenmoe._tools.plan.estimate import Record
from evenmoe._tools.plan.model import BALANCES, PHASES

_VERDICTS = {
    "pays": "Balancing pays",
    "tie": "Balancing makes little difference",
    "loses": "Balancing does not pay",
}


def describe(setting: Record) -> dict[str, str]:
    shape, skew = setting["shape"], setting["skew"]
    return {
        "routing": plain(setting["trace"]) if skew is None else f"a synthetic maxvio of {skew:g}",
        "layer": f"H={shape['hidden']}, I={shape['inner']}, E={shape['experts']},"
        f" K={shape['top_k']}, {setting['dtype']},"
        f" {'forward and backward' if setting['training'] else 'forward only'}",
        "rank": f"{setting['tflops']:g} TFLOP/s, {setting['memory_gbps']:g} GB/s of memory",
        "links": f"{setting['intra_gbps']:g} GB/s within a node of {setting['ranks_per_node']},"
        f" {setting['inter_gbps']:g} GB/s between nodes",
        "exchange": f"the {setting['transport']} transport between nodes",
    }


def heading(cluster: Record) -> str:
    return (
        f"{_counted(cluster['ranks'], 'rank')} on {_counted(cluster['nodes'], 'node')},"
        f" {_counted(cluster['tokens'], 'token')} a rank"
    )


def verdict(cluster: Record) -> str:
    ratio = f"{cluster['best']} runs at {cluster['speedup']:.2f} times the speed of off"
    return f"{_VERDICTS[cluster['verdict']]}: {ratio}."


def print_setting(setting: Record, notes: list[str]) -> None:
    print_lines(describe(setting))
    print("Times are estimates for one layer's step, without overlap or latency.")
    _print_notes(notes)


def print_cluster(cluster: Record) -> None:
    console = new_console()
    print(f"\n{heading(cluster)}, copy_cost {cluster['copy_cost']}")
    steps = _counted(len(cluster["steps"]), "step")
    print(f"Means of {steps}, with maxvio {cluster['maxvio']:.3g}")
    if len(cluster["layers"]) > 1:
        console.print(_layers(cluster))
    console.print(_summary(cluster))
    _print_notes(cluster["notes"])
    print(verdict(cluster), flush=True)


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"Note: {note}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column(first, overflow="fold")
    for name in others:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _layers(cluster: Record) -> Table:
    table = _table("layer", "maxvio", *(f"{balance} (ms)" for balance in BALANCES))
    for layer in cluster["layers"]:
        times = (f"{layer[balance]['figures']['seconds'] * 1e3:,.3f}" for balance in BALANCES)
        table.add_row(plain(layer["layer"]), f"{layer['maxvio']:.3g}", *times)
    table.add_row()
    return table


def _summary(cluster: Record) -> Table:
    table = _table("", *BALANCES)

    def add(label: str, key: str, scale: float, digits: int) -> None:
        values = (cluster[balance]["figures"][key] * scale for balance in BALANCES)
        table.add_row(label, *(f"{value:,.{digits}f}" for value in values))

    add("rows on the idlest rank", "least_rows", 1, 0)
    add("rows on the busiest rank", "most_rows", 1, 0)
    add("  with padding", "most_padded_rows", 1, 0)
    add("experts copied", "copies", 1, 1)
    links = {"intra": "within nodes", "inter": "between nodes"}
    for link, where in list(links.items())[: cluster["nodes"]]:
        add(f"tokens {where} (MB)", f"{link}_token_bytes", 1e-6, 1)
        add(f"copies {where} (MB)", f"{link}_copy_bytes", 1e-6, 1)
    add("estimated step (ms)", "seconds", 1e3, 3)
    for phase in PHASES:
        add(f"  {phase}", f"{phase}_seconds", 1e3, 3)
    return table
