"""Estimate whether balancing pays, for a routing trace or a skew on a described cluster."""

import argparse
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor

import evenmoe
from evenmoe._tools.bench.workload import Shape
from evenmoe._tools.cli import options
from evenmoe._tools.output import plain, save_json, type_name
from evenmoe._tools.plan import estimate, steps, table, trace
from evenmoe._tools.plan.model import Model
from evenmoe._tools.plan.trace_csv import Choices
from evenmoe._torch import limits

_TOKENS = 4096
_MAX_STEPS = 1024
_MAX_CLUSTERS = 16
_MAX_PADDING = 2**16
_SPEEDS = 1e-6, 1e9
_SETTINGS = ("skew", "training", "token_padding", "ranks_per_node", "transport")
_SPEED_SETTINGS = ("tflops", "memory_gbps", "intra_gbps", "inter_gbps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, default = options.count, " (default: %(default)s)"
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("trace", nargs="?", type=Path, help="expert ids: .npy, .safetensors or CSV")
    source.add_argument("--skew", type=options.maxvio, metavar="MAXVIO", help=options.MAXVIO_HELP)
    add = parser.add_argument
    add("--shape", type=options.shape, help=f"{options.SHAPE_HELP} (default: a recorded trace's)")
    add("--tokens", type=count, help=f"on each rank (default: the trace's share, or {_TOKENS})")
    add("--steps", type=count, default=4, help=f"the most to plan for each layer{default}")
    add("--layers", nargs="+", metavar="NAME", help="the trace's to plan; * matches anything")
    options.add_dtype(parser)
    add("--training", action="store_true", help="count the backward pass too")
    add("--token-padding", type=count, default=128, metavar="P", help=f"the buffer's{default}")
    add("--copy-cost", type=int, metavar="ROWS", help="for auto (default: from the speeds)")
    options.add_outputs(parser, "evenmoe-plan.json")

    add = parser.add_argument_group("reading a trace").add_argument
    add("--axes", type=axes, default=(), help="an array's, in order, such as tokens,layers,k")
    add("--layer-column", metavar="NAME", help="the CSV column that tells layers apart")
    add("--ignore-columns", nargs="+", default=(), metavar="NAME", help="CSV columns to pass over")

    about = "Speeds are one rank's, in each direction, and in bytes: 400 Gbit/s is 50 GB/s."
    add = parser.add_argument_group("the cluster", about).add_argument
    add("--ranks", type=count, nargs="+", default=[8], metavar="R", help="one or more (default: 8)")
    add("--ranks-per-node", type=count, default=8, metavar="N", help=default)
    transports = "collective", "hierarchical"
    add("--transport", choices=transports, default=transports[0], help=f"across nodes{default}")
    for flag, name, unit, value, text in (
        ("--intra-node", "intra_gbps", "GB/S", 360.0, "the link within a node"),
        ("--inter-node", "inter_gbps", "GB/S", 50.0, "the link between nodes"),
        ("--tflops", "tflops", "TFLOP/S", 600.0, "what the matmuls reach"),
        ("--memory", "memory_gbps", "GB/S", 3000.0, "reading weights"),
    ):
        add(flag, dest=name, type=speed, default=value, metavar=unit, help=text + default)


def speed(text: str) -> float:
    low, high = _SPEEDS
    if not low <= options.number(text) <= high:
        raise argparse.ArgumentTypeError(f"expected a number from {low} to {high:g}, got {text!r}")
    return float(text)


def axes(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for name in text.split(","))
    if {*names, "layers"} != {*trace.AXES} or max(names.count("k"), names.count("layers")) > 1:
        rule = "k, tokens (once or more) and perhaps layers, such as tokens,layers,k"
        raise argparse.ArgumentTypeError(f"expected {rule}, got {text!r}")
    return names


def main(arguments: argparse.Namespace) -> int:
    shape = _shape(arguments)
    _check_limits(arguments, shape)
    json_path, plot_path = _outputs(arguments)
    tokens, most, notes = arguments.tokens, arguments.steps, list[str]()
    if arguments.trace is None:
        for name in ("layers", "axes", "layer_column", "ignore_columns"):
            if getattr(arguments, name):
                raise ValueError(f"expected a trace to be given with --{name.replace('_', '-')}")
        skew, tokens = arguments.skew, tokens or _TOKENS
        work = {
            ranks: steps.from_skew(shape, skew, ranks, tokens, most) for ranks in arguments.ranks
        }
    else:
        columns = Choices(arguments.layer_column, arguments.ignore_columns)
        layers, notes = trace.read(arguments.trace, shape, arguments.axes, columns)
        layers = _select(layers, arguments.layers or ["*"])
        work = {ranks: steps.from_trace(layers, ranks, tokens, most) for ranks in arguments.ranks}
    for path in filter(None, (json_path, plot_path)):
        path.parent.mkdir(parents=True, exist_ok=True)

    model = Model(
        shape=shape,
        element_bytes=arguments.dtype.itemsize,
        training=arguments.training,
        token_padding=arguments.token_padding,
        ranks_per_node=min(arguments.ranks_per_node, limits.MAX_RANKS),
        flops=arguments.tflops * 1e12,
        memory_speed=arguments.memory_gbps * 1e9,
        intra_speed=arguments.intra_gbps * 1e9,
        inter_speed=arguments.inter_gbps * 1e9,
        hierarchical=arguments.transport == "hierarchical",
    )
    setting = {
        "evenmoe": evenmoe.__version__,
        "trace": arguments.trace and str(arguments.trace),
        "shape": shape._asdict(),
        "dtype": type_name(arguments.dtype),
        **{name: getattr(arguments, name) for name in _SETTINGS + _SPEED_SETTINGS},
    }
    table.print_setting(setting, notes)
    clusters = []
    for ranks, own in work.items():
        clusters.append(estimate.cluster(model, ranks, own, arguments.copy_cost))
        table.print_cluster(clusters[-1])
    report = {"setting": setting, "notes": notes, "clusters": clusters}
    save_json(json_path, report, indent=None)
    if plot_path is None:
        print(plain(f"Wrote {json_path}, but no plot: matplotlib is not installed"))
        return 0
    from evenmoe._tools.plan import plot  # matplotlib is slow to import.

    plot.save(setting, clusters, plot_path)
    print(plain(f"Wrote {json_path} and {plot_path}"))
    return 0


def _shape(arguments: argparse.Namespace) -> Shape:
    if isinstance(arguments.shape, Shape):
        return arguments.shape
    recorded = arguments.trace and trace.recorded_shape(arguments.trace)
    if not recorded:
        raise ValueError(f"expected --shape ({options.SHAPE_HELP}), or a trace that records one")
    try:
        return options.shape(recorded[:100])
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"the trace's recorded shape: {error}") from None


def _check_limits(arguments: argparse.Namespace, shape: Shape) -> None:
    options.check_shape(shape)
    options.check_range("the number of --ranks values", len(arguments.ranks), 1, _MAX_CLUSTERS)
    options.check_range("--steps", arguments.steps, 1, _MAX_STEPS)
    options.check_range("--token-padding", arguments.token_padding, 1, _MAX_PADDING)
    options.check_range("--copy-cost", arguments.copy_cost or 0, 0, limits.MAX_ROWS)
    for ranks in arguments.ranks:
        options.check_ranks(ranks, shape)
        if arguments.tokens:
            steps.check_size(ranks, arguments.tokens, shape.top_k)


def _outputs(arguments: argparse.Namespace) -> tuple[Path, Path | None]:
    """Without matplotlib there is no plot, unless one is asked for."""
    options.check_output("--json", arguments.json)
    plot = options.plot_path(arguments) if arguments.plot or options.can_plot() else None
    files = [path.resolve() for path in (arguments.json, plot, arguments.trace) if path]
    if len(set(files)) < len(files):
        raise ValueError("expected the trace, --json and --plot to be different files")
    return arguments.json, plot


def _select(layers: dict[str, Tensor], patterns: list[str]) -> dict[str, Tensor]:
    chosen: set[str] = set()
    for pattern in patterns:
        found = {name for name in layers if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            rule = f"match layers such as {next(iter(layers))!r}"
            raise ValueError(f"expected --layers to {rule}, got {pattern!r}")
        chosen |= found
    return {name: ids for name, ids in layers.items() if name in chosen}
