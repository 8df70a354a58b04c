"""Run one layer, check it against a float64 reference and time it."""

import argparse
from functools import partial

import torch

from evenmoe._checkpoint import families
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._experts.call import experts, plan_experts
from evenmoe._nn.moe import MoE
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._tools import reference
from evenmoe._tools.bench import timing, workload
from evenmoe._tools.cli import options, run_ranks
from evenmoe._tools.output import plain
from evenmoe._torch import devices

_DEFAULT_SHAPE = "granite"
_ACROSS_RANKS = {"skew": None, "gpus": 1, "balance": "exact", "transport": "auto"}  # The defaults.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shape", type=options.shape, help=f"{options.SHAPE_HELP} (default: {_DEFAULT_SHAPE})"
    )
    source.add_argument("--model", help="a checkpoint's folder or hub id")
    parser.add_argument("--layer", type=int, default=0, help="the checkpoint's layer (default: 0)")
    parser.add_argument(
        "--tokens", type=options.count, default=256, help="on each rank (default: 256)"
    )
    parser.add_argument(
        "--dtype",
        type=options.dtype,
        help="bf16, fp16 or fp32 (default: the checkpoint's, or bf16)",
    )
    parser.add_argument(
        "--format",
        choices=options.FORMATS,
        metavar="FORMAT",
        help=f"{options.FORMAT_HELP} (default: the checkpoint's, or {workload.PLAIN})",
    )
    parser.add_argument("--kernel", default="auto", help="force one that `evenmoe info` lists")
    options.add_device(parser)
    add = parser.add_argument_group("across ranks").add_argument
    add("--ranks", type=options.count, help="threads that split the experts")
    add("--gpus", type=options.gpus, default=1, metavar="N", help=options.GPUS_HELP)
    add(
        "--skew",
        type=options.maxvio,
        metavar="MAXVIO",
        help=f"{options.MAXVIO_HELP} (default: as the layer routes)",
    )
    add("--balance", choices=options.BALANCES, default="exact", help="(default: exact)")
    run_ranks.add_transport(add)


def main(arguments: argparse.Namespace) -> int:
    _check(arguments)
    torch.manual_seed(0)
    name, layer = _layer(arguments)
    format = _quantize(layer, arguments.format)
    device, dtype = arguments.device, layer._dtype
    count, hidden, inner = layer.down.shape
    details, deviation = (run_ranks.measure if arguments.ranks else _measure)(arguments, layer)
    tolerance = reference.tolerance(dtype, layer.quantize_activations)
    correct = deviation.within(tolerance)
    lines = {
        "layer": f"{name}: H={hidden}, I={inner}, E={count}, K={layer.top_k}, {dtype}",
        "device": f"{device} ({devices.info(device).name})",
        **({} if format == workload.PLAIN else {"weights": _describe_weights(layer, format)}),
        **details,
        "check": f"{'ok' if correct else 'WRONG'}: error {deviation} (allowed: {tolerance})",
    }
    for label, text in lines.items():
        print(f"{label:9}{plain(text)}")
    return 0 if correct else 1


def _check(arguments: argparse.Namespace) -> None:
    """Everything that can be refused before the layer is made or downloaded."""
    ranks, tokens = arguments.ranks, arguments.tokens
    for name, default in _ACROSS_RANKS.items():
        if ranks is None and getattr(arguments, name) != default:
            raise ValueError(f"expected --ranks to be given with --{name}")
    if arguments.model is None and arguments.layer != 0:
        raise ValueError("expected --model to be given with --layer")
    options.check_kernel("--kernel", arguments.kernel, arguments.device)
    shape = _shape(arguments)
    options.check_shape(shape, tokens)
    if ranks is not None:
        options.check_ranks(ranks, shape)
        options.check_buffer(ranks, shape, tokens, arguments.balance)
        options.rank_devices(arguments)
    options.check_memory(arguments, shape, (ranks or 1) * tokens, arguments.model is not None)


def _shape(arguments: argparse.Namespace) -> workload.Shape:
    if arguments.model is None:
        return arguments.shape or workload.SHAPES[_DEFAULT_SHAPE]
    settings = families.settings_of(Checkpoint(arguments.model).config)
    sizes = ("hidden_size", "intermediate_size", "num_experts", "top_k")
    return workload.Shape(arguments.model, *(settings[name] for name in sizes))


def _measure(
    arguments: argparse.Namespace, layer: MoE
) -> tuple[dict[str, str], reference.Deviation]:
    device, dtype, tokens = arguments.device, layer._dtype, arguments.tokens
    count, hidden, inner = layer.down.shape
    shape = workload.Shape("", hidden, inner, count, layer.top_k)
    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    weights, ids = layer.route(x)
    batch = workload.Batch(x, ids, weights)
    parameters = layer._expert_arguments()

    plan = plan_experts(*batch, **parameters, kernel=arguments.kernel)
    call = partial(experts, *batch, **parameters, kernel=arguments.kernel)
    seconds, (y,) = timing.measure([call], device, timing.Budget.for_cell(device, tokens))
    sample = workload.sample(tokens, device)
    expected = reference.experts(*batch.take(sample), **parameters)

    rows = ids.flatten().bincount(minlength=count)
    flops, touched = shape.flops(tokens), _weight_bytes(layer) // count * len(ids.unique())
    lines = {
        "tokens": f"{tokens}, {int(rows.min())} to {int(rows.max())} rows an expert",
        "kernels": f"{plan.gate_up}, {plan.down}; workspace {plan.workspace_bytes / 2**20:.1f} MiB",
        "time": f"{seconds * 1e6:,.1f} us for the experts: {flops / seconds / 1e12:.3g} TFLOP/s,"
        f" {touched / seconds / 1e9:.1f} GB/s of weights",
    }
    return lines, reference.deviation(y[sample], expected)


def _weight_bytes(layer: MoE) -> int:
    return int(layer.gate_up.nbytes + layer.down.nbytes)


def _describe_weights(layer: MoE, format: str) -> str:
    activations = ", with fp8 activations" if layer.quantize_activations else ""
    return f"{format}, {_weight_bytes(layer) / 2**20:,.1f} MiB{activations}"


def _quantize(layer: MoE, wanted: str | None) -> str:
    """Gives plain experts the wanted format, and returns the one that they have."""
    held = layer.down.format if isinstance(layer.down, QuantizedTensor) else workload.PLAIN
    if wanted is None or wanted == held:
        return held
    if held != workload.PLAIN:
        raise ValueError(f"expected --format to be {held} like the checkpoint, got {wanted}")
    layer.quantize(wanted, shared=False)
    layer.quantize_activations = workload.rounds_activations(wanted)
    return wanted


def _layer(arguments: argparse.Namespace) -> tuple[str, MoE]:
    device, dtype = arguments.device, arguments.dtype
    if arguments.model is not None:
        layer = MoE.from_pretrained(arguments.model, arguments.layer, device=device, dtype=dtype)
        return f"{arguments.model}, layer {arguments.layer}", layer
    shape = _shape(arguments)
    sizes = shape.hidden, shape.inner, shape.experts, shape.top_k
    return shape.name, MoE(*sizes, device=device, dtype=dtype or torch.bfloat16)
