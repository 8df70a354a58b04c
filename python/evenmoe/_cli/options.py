"""Options that several commands share."""

import argparse
import math

import torch

from evenmoe import _devices, _formats
from evenmoe._bench.workload import PLAIN, SHAPES, Shape

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SHAPE_HELP = f"{', '.join(SHAPES)}, or H,I,E,K"
FORMATS = [PLAIN, *_formats.FORMATS]
FORMAT_HELP = (
    f"of the weights: {PLAIN} (plain, in --dtype), {', '.join(_formats.FORMATS)};"
    " the fp8 ones also quantise activations"
)
MAXVIO_HELP = "the hottest expert's load over the mean, less 1"
GPUS_HELP = "deal the ranks over N GPUs from --device on, or over 'all' (default: 1)"
BALANCES = ["exact", "auto", "off"]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def maxvio(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number from 0, got {text!r}")
    return float(text)


def check_ranks(ranks: int, experts: int) -> None:
    if experts % ranks:
        raise ValueError(f"expected --ranks to divide the {experts} experts, got {ranks}")


def shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"expected {SHAPE_HELP}, got {text!r}")
    hidden, inner, experts, top_k = map(count, text.split(","))
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"expected K to be at most E, got {text!r}")
    return Shape(text, hidden, inner, experts, top_k)


def dtype(text: str) -> torch.dtype:
    if text not in _DTYPES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_DTYPES)}, got {text!r}")
    return _DTYPES[text]


def device(text: str) -> torch.device:
    devices = {str(device): device for device in _devices.available()}
    name = {"cuda": "cuda:0", "best": str(_devices.best())}.get(text, text)
    if name not in devices:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(devices)}, got {text!r}")
    if devices[name].type == "cuda":
        torch.cuda.set_device(devices[name])  # Graphs and events belong to the current device.
    return devices[name]


def gpus(text: str) -> int | str:
    if text != "all" and (not text.isdecimal() or int(text) < 1):
        raise argparse.ArgumentTypeError(f"expected a positive integer or 'all', got {text!r}")
    return text if text == "all" else int(text)


def rank_devices(arguments: argparse.Namespace) -> list[torch.device]:
    """Deals --ranks over --gpus devices, of which --device is the first."""
    first, ranks = arguments.device, arguments.ranks
    present = [other for other in _devices.available() if other.type == first.type]
    usable = present[present.index(first) :]
    wanted = len(usable) if arguments.gpus == "all" else arguments.gpus
    if wanted > len(usable):
        raise ValueError(
            f"expected --gpus to be at most {len(usable)} with --device {first}, got {wanted}"
        )
    if wanted > ranks and arguments.gpus != "all":
        raise ValueError(f"expected --gpus to be at most --ranks, {ranks}, got {wanted}")
    return _devices.deal(usable[:wanted], ranks)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=device,
        default="best",
        help="cpu or cuda[:N] (default: a GPU if there is one)",
    )
