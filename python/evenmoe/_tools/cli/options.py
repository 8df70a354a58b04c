"""Options that several commands share."""

import argparse
import math
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from evenmoe import _quant
from evenmoe._sharding import Settings
from evenmoe._tools.bench.workload import PLAIN, SHAPES, Shape
from evenmoe._torch import devices as _devices
from evenmoe._torch import limits

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SHAPE_HELP = f"{', '.join(SHAPES)}, or H,I,E,K"
FORMATS = [PLAIN, *_quant.FORMATS]
FORMAT_HELP = (
    f"of the weights: {PLAIN} (plain, in --dtype), {', '.join(_quant.FORMATS)};"
    " the fp8 ones also quantise activations"
)
MAXVIO_HELP = "the hottest expert's load over the mean, less 1"
BALANCES = ["exact", "auto", "off"]


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number such as 0.5, got {text!r}") from None


def seconds(text: str) -> float:
    if not 0 < number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def maxvio(text: str) -> float:
    if not 0 <= number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number from 0, got {text!r}")
    return float(text)


def check_range(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise ValueError(f"expected {name} to be from {low} to {high:,}, got {value:,}")


def check_shape(shape: Shape, tokens: int = 1) -> None:
    check_range("H", shape.hidden, 1, limits.MAX_WIDTH)
    check_range("I", shape.inner, 1, limits.MAX_WIDTH)
    check_range("E", shape.experts, 1, limits.MAX_EXPERTS)
    check_range(f"--tokens, with K = {shape.top_k},", tokens, 1, limits.MAX_ROWS // shape.top_k)


def check_ranks(ranks: int, shape: Shape) -> None:
    check_range("--ranks", ranks, 1, limits.MAX_RANKS)
    check_range("K across ranks", shape.top_k, 1, limits.MAX_TOP_K_ACROSS_RANKS)
    if shape.experts % ranks:
        raise ValueError(f"expected --ranks to divide the {shape.experts} experts, got {ranks}")


def check_buffer(ranks: int, shape: Shape, tokens: int, balance: str) -> None:
    settings = Settings(tokens, shape.hidden, shape.top_k, shape.experts, balance, timeout=0)
    name = f"the rows of all ranks' buffers, with --balance {balance},"
    check_range(name, ranks * settings.capacity(ranks), 1, limits.MAX_ROWS)


def check_memory(arguments: argparse.Namespace, shape: Shape, tokens: int, packed: bool) -> None:
    """Linux would grant the memory piece by piece, and kill the process once it is filled.

    ``packed`` weights may take as little as four bits.
    """
    if arguments.device.type != "cpu":
        return
    _, hidden, inner, experts, top_k = shape
    size = (arguments.dtype or torch.bfloat16).itemsize
    weights = 3 * hidden * inner * experts * (0.5 if packed else size)
    least = weights + tokens * (size * (2 * hidden + experts) + 8 * top_k)
    if least > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        rule = f"fit in this machine's {memory / 2**30:,.1f} GiB of memory"
        got = f"at least {least / 2**30:,.1f} GiB"
        raise ValueError(f"expected the layer and its tokens to {rule}, got {got}")


def check_kernel(option: str, kernel: str, device: torch.device) -> None:
    known = ["auto", *_devices.experts_kernels(device)]
    if kernel not in known:
        raise ValueError(f"expected {option} to be among {', '.join(known)}, got {kernel!r}")


def check_output(option: str, path: Path) -> None:
    """A file that cannot be written should stop a command before its work, not after."""
    if path.is_dir():
        raise ValueError(f"expected {option} to name a file, got a folder: {str(path)!r}")
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if nearest != path and not nearest.is_dir():
        raise ValueError(f"expected {option} to lie in a folder, got the file {str(nearest)!r}")
    if not os.access(nearest, os.W_OK):
        raise ValueError(f"expected {option} to be writable, got the read-only {str(nearest)!r}")


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def plot_path(arguments: argparse.Namespace) -> Path:
    """Checks --plot, and that it differs from --json."""
    if not can_plot():
        raise ValueError("expected matplotlib to be installed, to plot (pip install matplotlib)")
    from matplotlib.backend_bases import FigureCanvasBase  # Slow to import.

    path: Path = arguments.plot or arguments.json.with_suffix(".png")
    check_output("--plot", path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"expected --plot to end in .png, .svg or .pdf, got {str(path)!r}")
    if path.resolve() == arguments.json.resolve():
        raise ValueError("expected --json and --plot to be different files")
    return path


def shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 3:
        raise argparse.ArgumentTypeError(f"expected {SHAPE_HELP}, got {text!r}")
    hidden, inner, experts, top_k = (count(size.strip()) for size in text.split(","))
    if top_k > experts:
        raise argparse.ArgumentTypeError(f"expected K to be at most E, got {text!r}")
    return Shape(text, hidden, inner, experts, top_k)


def dtype(text: str) -> torch.dtype:
    if text not in _DTYPES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(_DTYPES)}, got {text!r}")
    return _DTYPES[text]


def device(text: str) -> torch.device:
    devices = {str(device): device for device in _devices.available()}
    try:
        best = str(_devices.best()) if text.startswith(("best", "cuda")) else None
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    name = {"cuda": "cuda:0", "best": best}.get(text, text)
    if name not in devices:
        hint = " (`evenmoe info` shows what this build can use)" if "cuda" in text else ""
        known = ", ".join(devices)
        raise argparse.ArgumentTypeError(f"expected one of {known}, got {text!r}{hint}")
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
    about = "cpu or cuda[:N] (default: a GPU if there is one)"
    parser.add_argument("--device", type=device, default="best", help=about)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", type=dtype, default="bf16", help="bf16 (default), fp16 or fp32")


def add_outputs(parser: argparse.ArgumentParser, json: str) -> None:
    parser.add_argument("--json", type=Path, default=Path(json), help="(default: %(default)s)")
    parser.add_argument("--plot", type=Path, help="(default: the JSON file's name, with .png)")


def add_ranks(add: Callable[..., object]) -> None:
    about = "deal the ranks over N GPUs from --device on, or over 'all' (default: 1)"
    add("--gpus", type=gpus, default=1, metavar="N", help=about)
    transports = ["auto", "symmetric", "collective", "hierarchical"]
    add("--transport", choices=transports, default="auto", help="(default: auto)")


def widen_queues() -> None:
    """As ``run_threads`` asks, before parsing --device starts CUDA."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
