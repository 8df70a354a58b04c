"""Time the experts block beside its floor and its peers, or across ranks."""

import argparse
from pathlib import Path

import torch

from evenmoe import _devices
from evenmoe._bench import backward_suite, contenders, layer_suite, report, timing
from evenmoe._bench.workload import PLAIN, SHAPES, Row
from evenmoe._cli import bench_ep, bench_shuffle, options

_GRIDS = {
    "cuda": (["qwen", "mixtral", "gptoss", "dsv3"], [1, 16, 256, 4096, 16384]),
    "cpu": (["qwen"], [1, 16, 512]),
}
_MXFP4_GPU_SHAPES = ["gptoss", "qwen"]
_GPU_FORMATS = [PLAIN, "mxfp4", "fp8_block"]
_BACKWARD_TOKENS = {"cuda": [16384], "cpu": [512]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        choices=["layer", "ep", "shuffle"],
        default="layer",
        help="one device (default), expert parallelism, or the shuffles",
    )
    add("--backward", action="store_true", help="time forward plus backward, of evenmoe alone")
    add("--shapes", nargs="+", type=options.shape, metavar="SHAPE", help=options.SHAPE_HELP)
    add(
        "--formats",
        nargs="+",
        choices=options.FORMATS,
        metavar="FORMAT",
        help=f"{options.FORMAT_HELP} (default: {PLAIN};"
        f" on a GPU, without --shapes, {' '.join(_GPU_FORMATS)})",
    )
    add("--tokens", nargs="+", type=options.count, metavar="T", help="token counts")
    add(
        "--contenders",
        nargs="*",
        choices=list(contenders.PEERS),
        metavar="PEER",
        help=f"peers to run beside evenmoe, or none: {', '.join(contenders.PEERS)}"
        " (default: those that suit the device and are installed)",
    )
    add(
        "--kernels",
        nargs="+",
        default=["auto"],
        metavar="KERNEL",
        help="evenmoe's kernels, a column each (default: auto)",
    )
    options.add_device(parser)
    add("--dtype", type=options.dtype, default="bf16", help="bf16 (default), fp16 or fp32")
    add(
        "--seconds",
        type=options.seconds,
        help="time for each measurement, with a third more to warm up",
    )
    add(
        "--json",
        type=Path,
        default=Path("evenmoe-bench.json"),
        help="rewritten after every cell (default: %(default)s)",
    )
    add("--plot", type=Path, help="(default: the JSON file's name, with .png)")
    bench_ep.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.suite != "layer":
        if arguments.contenders or arguments.formats or arguments.kernels != ["auto"]:
            raise ValueError("--contenders, --formats and --kernels belong to --suite layer")
        if arguments.backward:
            raise ValueError("--backward belongs to --suite layer")
    if arguments.suite == "ep":
        if arguments.plot:
            raise ValueError("plots belong to --suite layer and --suite shuffle")
        return bench_ep.main(arguments)
    if arguments.gpus != 1:
        raise ValueError("--gpus belongs to --suite ep")
    if arguments.suite == "shuffle":
        return bench_shuffle.main(arguments)
    device: torch.device = arguments.device
    known = ["auto", *_devices.info(device).kernels]
    for kernel in arguments.kernels:
        if kernel not in known:
            raise ValueError(f"expected --kernels to be among {', '.join(known)}, got {kernel!r}")
    tokens = _GRIDS[device.type][1]
    kind, peers = layer_suite.LayerSuite, arguments.contenders
    if arguments.backward:
        if peers:
            raise ValueError(f"expected no --contenders with --backward, got {' '.join(peers)}")
        if set(arguments.formats or ()) - {PLAIN}:
            raise ValueError("expected no quantised --formats with --backward: they are frozen")
        kind, peers, tokens = backward_suite.BackwardSuite, [], _BACKWARD_TOKENS[device.type]
    suite = kind(
        device=device,
        dtype=arguments.dtype,
        rows=_rows(arguments),
        tokens=arguments.tokens or tokens,
        contenders=contenders.select(device, arguments.kernels, peers),
        budget=arguments.seconds and timing.Budget(arguments.seconds / 3, arguments.seconds),
    )
    plot = arguments.plot or arguments.json.with_suffix(".png")
    return 0 if report.run(suite, arguments.json, plot) else 1


def _rows(arguments: argparse.Namespace) -> list[Row]:
    gpu = arguments.device.type == "cuda"
    usual = arguments.dtype == torch.bfloat16 and not (arguments.shapes or arguments.backward)
    rows = []
    for format in dict.fromkeys(arguments.formats or (_GPU_FORMATS if gpu and usual else [PLAIN])):
        names = _MXFP4_GPU_SHAPES if gpu and format == "mxfp4" else _GRIDS[arguments.device.type][0]
        rows += [Row(format, shape) for shape in arguments.shapes or [SHAPES[n] for n in names]]
    return rows
