"""Time the experts block beside its floor and its peers, or across ranks."""

import argparse
from pathlib import Path

import torch

from evenmoe import _devices
from evenmoe._bench import backward_suite, contenders, layer_suite, report, timing
from evenmoe._bench.workload import SHAPES
from evenmoe._cli import bench_ep, options

_GRIDS = {
    "cuda": (["qwen", "mixtral", "gptoss", "dsv3"], [1, 16, 256, 4096, 16384]),
    "cpu": (["qwen"], [1, 16, 512]),
}
_BACKWARD_TOKENS = {"cuda": [16384], "cpu": [512]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        choices=["layer", "ep"],
        default="layer",
        help="one device (default), or expert parallelism",
    )
    add("--backward", action="store_true", help="time forward plus backward, of evenmoe alone")
    add("--shapes", nargs="+", type=options.shape, metavar="SHAPE", help=options.SHAPE_HELP)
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
    if arguments.suite == "ep":
        if arguments.contenders or arguments.plot or arguments.kernels != ["auto"]:
            raise ValueError("--contenders, --kernels and --plot belong to --suite layer")
        if arguments.backward:
            raise ValueError("--backward belongs to --suite layer")
        return bench_ep.main(arguments)
    if arguments.gpus != 1:
        raise ValueError("--gpus belongs to --suite ep")
    device: torch.device = arguments.device
    known = ["auto", *_devices.info(device).kernels]
    for kernel in arguments.kernels:
        if kernel not in known:
            raise ValueError(f"expected --kernels to be among {', '.join(known)}, got {kernel!r}")
    shapes, tokens = _GRIDS[device.type]
    kind, peers = layer_suite.LayerSuite, arguments.contenders
    if arguments.backward:
        if peers:
            raise ValueError(f"expected no --contenders with --backward, got {' '.join(peers)}")
        kind, peers, tokens = backward_suite.BackwardSuite, [], _BACKWARD_TOKENS[device.type]
    suite = kind(
        device=device,
        dtype=arguments.dtype,
        shapes=arguments.shapes or [SHAPES[name] for name in shapes],
        tokens=arguments.tokens or tokens,
        contenders=contenders.select(device, arguments.kernels, peers),
        budget=arguments.seconds and timing.Budget(arguments.seconds / 3, arguments.seconds),
    )
    plot = arguments.plot or arguments.json.with_suffix(".png")
    return 0 if report.run(suite, arguments.json, plot) else 1
