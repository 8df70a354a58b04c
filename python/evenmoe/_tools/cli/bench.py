"""Time the experts block beside its floor and its peers, or across ranks."""

import argparse
from importlib.util import find_spec
from itertools import product

import torch

from evenmoe._tools.bench import contenders, report, timing
from evenmoe._tools.bench.layer_suite import BackwardSuite, HostSuite, LayerSuite
from evenmoe._tools.bench.model_suite import ModelSuite
from evenmoe._tools.bench.ops_suites import AlignSuite, ShuffleSuite
from evenmoe._tools.bench.suite import Suite
from evenmoe._tools.bench.workload import ACTIVATIONS, PLAIN, SHAPES, Row, Shape
from evenmoe._tools.cli import bench_ep, options
from evenmoe._torch.limits import MAX_RANKS

_GRIDS = {
    "cuda": (["qwen", "mixtral", "gptoss", "dsv3"], [1, 16, 256, 4096, 16384]),
    "cpu": (["qwen"], [1, 16, 512]),
}
_MXFP4_GPU_SHAPES = ["gptoss", "qwen"]
_GPU_FORMATS = [PLAIN, "mxfp4", "fp8_block"]
_BACKWARD_TOKENS = {"cuda": [16384], "cpu": [512]}
_HOST_TOKENS = [1, 256]
_MODEL_TOKENS = {"cuda": [4096], "cpu": [128]}
_ALIGN_TOKENS = [16, 4096, 16384]
_SCOUT = Shape("scout", 5120, 8192, 16, 1)  # Llama 4's. Only the width and the experts count.
_SHUFFLE_SHAPES = {"cuda": [_SCOUT, SHAPES["qwen"]], "cpu": [_SCOUT]}
_SHUFFLE_TOKENS = {"cuda": [256, 4096, 16384], "cpu": [256, 2048]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, peers = parser.add_argument, list(contenders.PEERS)
    suites = ["layer", "host", "model", "align", "shuffle", "ep"]
    about = "the experts block (default), its time on the host, a transformers model,"
    about += " align_block_size, the shuffles, or expert parallelism"
    add("--suite", choices=suites, default="layer", help=about)
    add("--backward", action="store_true", help="time forward plus backward")
    add("--shapes", nargs="+", type=options.shape, metavar="SHAPE", help=options.SHAPE_HELP)
    about = f"(default: {PLAIN}; on a GPU, without --shapes, {' '.join(_GPU_FORMATS)})"
    about = f"{options.FORMAT_HELP} {about}"
    add("--formats", nargs="+", choices=options.FORMATS, metavar="FORMAT", help=about)
    about = "plain (in --dtype) or quantised to fp8; a row each (default: as the format is served)"
    add("--activations", nargs="+", choices=ACTIVATIONS, help=about)
    add("--tokens", nargs="+", type=options.count, metavar="T", help="token counts")
    about = f"{options.MAXVIO_HELP}; a row each (default: ids from random logits)"
    add("--skew", nargs="+", type=options.maxvio, metavar="MAXVIO", help=about)
    about = f"peers to run, or none: {', '.join(peers)} (default: the installed ones that suit)"
    add("--contenders", nargs="*", choices=peers, metavar="PEER", help=about)
    about = "evenmoe's kernels, a column each (default: auto)"
    add("--kernels", nargs="+", default=["auto"], metavar="KERNEL", help=about)
    about = "time each kernel with bitwise_invariance too, in a column of its own"
    add("--bitwise-invariance", action="store_true", help=about)
    add("--seconds", type=options.seconds, help="for each measurement, and a third to warm up")
    options.add_device(parser)
    options.add_dtype(parser)
    options.add_outputs(parser, "evenmoe-bench.json")
    bench_ep.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.suite not in ("layer", "host"):
        chosen = arguments.contenders or arguments.formats or arguments.skew
        modes = arguments.activations or arguments.bitwise_invariance
        if chosen or modes or arguments.kernels != ["auto"]:
            raise ValueError(
                "--activations, --bitwise-invariance, --contenders, --formats, --kernels and --skew"
                " belong to --suite layer and host"
            )
    if arguments.backward and arguments.suite != "layer":
        raise ValueError("--backward belongs to --suite layer")
    for shape in arguments.shapes or SHAPES.values():
        options.check_shape(shape, max(arguments.tokens or [1]))
    options.check_output("--json", arguments.json)
    if arguments.suite == "ep":
        if arguments.plot:
            raise ValueError("expected no --plot with --suite ep")
        return bench_ep.main(arguments)
    if arguments.gpus != 1:
        raise ValueError("--gpus belongs to --suite ep")
    plot = options.plot_path(arguments)
    return 0 if report.run(_suite(arguments), arguments.json, plot) else 1


def _suite(arguments: argparse.Namespace) -> Suite:
    device: torch.device = arguments.device
    shapes, tokens = arguments.shapes, arguments.tokens
    budget = arguments.seconds and timing.Budget(arguments.seconds / 3, arguments.seconds)
    if arguments.suite == "align":
        grid = shapes or [SHAPES["dsv3full"]], tokens or _ALIGN_TOKENS
        return AlignSuite(device, arguments.dtype, *grid, budget)
    if arguments.suite == "shuffle":
        options.check_range("--ranks", arguments.ranks, 1, MAX_RANKS)
        grid = shapes or _SHUFFLE_SHAPES[device.type], tokens or _SHUFFLE_TOKENS[device.type]
        return ShuffleSuite(device, arguments.dtype, *grid, budget, arguments.ranks)
    if arguments.suite == "model":
        if not find_spec("transformers"):
            raise ValueError("expected transformers to be installed for --suite model")
        tokens = tokens or _MODEL_TOKENS[device.type]
        return ModelSuite(device, arguments.dtype, shapes or [SHAPES["qwen"]], tokens, budget)

    for kernel in arguments.kernels:
        options.check_kernel("--kernels", kernel, device)
    kind, peers, usual_tokens = LayerSuite, arguments.contenders, _GRIDS[device.type][1]
    if arguments.suite == "host":
        kind, peers, usual_tokens = HostSuite, peers or [], _HOST_TOKENS
    if arguments.backward:
        trainers = [name for name, peer in contenders.PEERS.items() if peer.trains]
        if others := [name for name in peers or () if name not in trainers]:
            rule = f"no --contenders but {', '.join(trainers)} with --backward"
            raise ValueError(f"expected {rule}, got {' '.join(others)}")
        if set(arguments.formats or ()) - {PLAIN}:
            raise ValueError("expected no quantised --formats with --backward: they are frozen")
        if "fp8" in (arguments.activations or ()):
            raise ValueError("expected no --activations fp8 with --backward")
        kind, usual_tokens = BackwardSuite, _BACKWARD_TOKENS[device.type]
    rows = _rows(arguments)
    for row in rows:
        options.check_memory(arguments, row.shape, max(tokens or usual_tokens), row.format != PLAIN)
    if peers is None:
        peers = contenders.installed(device, rows, arguments.backward)
    chosen = contenders.ours(arguments.kernels, arguments.bitwise_invariance)
    chosen |= contenders.peers(peers)
    return kind(device, arguments.dtype, rows, tokens or usual_tokens, budget, chosen)


def _rows(arguments: argparse.Namespace) -> list[Row]:
    gpu = arguments.device.type == "cuda"
    usual = arguments.dtype == torch.bfloat16 and not (arguments.shapes or arguments.backward)
    rows = []
    for format in dict.fromkeys(arguments.formats or (_GPU_FORMATS if gpu and usual else [PLAIN])):
        names = _MXFP4_GPU_SHAPES if gpu and format == "mxfp4" else _GRIDS[arguments.device.type][0]
        if arguments.suite == "host":
            names = ["qwen"]
        shapes = arguments.shapes or [SHAPES[name] for name in names]
        for activations, shape in product(dict.fromkeys(arguments.activations or [None]), shapes):
            rows += [Row(format, shape, maxvio, activations) for maxvio in arguments.skew or [None]]
    return rows
