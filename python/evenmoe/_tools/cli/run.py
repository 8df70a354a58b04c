"""Run one layer, check it against a float64 reference and time it."""

import argparse
from functools import partial
from typing import Any

import torch

from evenmoe import MoE, experts, plan_experts
from evenmoe._checkpoint import Checkpoint, LayerSource, settings_of
from evenmoe._tools import reference
from evenmoe._tools.bench import timing, workload
from evenmoe._tools.cli import options, run_ranks
from evenmoe._tools.output import print_lines
from evenmoe._torch import devices

_DEFAULT_SHAPE = "granite"
_ACROSS_RANKS = {"skew": None, "gpus": 1, "balance": "exact", "transport": "auto"}  # The defaults.
_EXPERTS_ARGUMENTS = (
    *("gate_up", "down", "gate_up_bias", "down_bias"),
    *("activation", "quantize_activations", "scale_format"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--shape", type=options.shape, help=f"{options.SHAPE_HELP} (default: {_DEFAULT_SHAPE})")
    add("--model", help="a checkpoint's folder or hub id")
    add, default = parser.add_argument, f"(default: the checkpoint's, or {workload.PLAIN})"
    add("--layer", type=int, default=0, help="the checkpoint's layer (default: 0)")
    add("--tokens", type=options.count, default=256, help="on each rank (default: 256)")
    add("--dtype", type=options.dtype, help=f"bf16, fp16 or fp32 {default}")
    about = f"{options.FORMAT_HELP} {default}"
    add("--format", choices=options.FORMATS, metavar="FORMAT", help=about)
    add("--kernel", default="auto", help="force one that `evenmoe info` lists")
    options.add_device(parser)
    add = parser.add_argument_group("across ranks").add_argument
    add("--ranks", type=options.count, help="threads that shard the experts")
    about = f"{options.MAXVIO_HELP} (default: as the layer routes)"
    add("--skew", type=options.maxvio, metavar="MAXVIO", help=about)
    add("--balance", choices=options.BALANCES, default="exact", help="(default: exact)")
    options.add_ranks(add)


def main(arguments: argparse.Namespace) -> int:
    shape, device = _checked_shape(arguments), arguments.device
    torch.manual_seed(0)
    layer, dtype = _layer(arguments, shape)
    weights = _quantize(layer, arguments.format)
    sizes = (arguments.ranks or 1) * arguments.tokens, layer.router.in_features
    x = torch.randn(sizes, dtype=dtype, device=device)
    table = getattr(layer, "hash_table", None)
    token_ids = None if table is None else torch.randint(len(table), sizes[:1], device=device)
    weights_and_ids = layer.route(x, token_ids)
    rows = layer.to_latent(x) if hasattr(layer, "to_latent") else x
    batch = workload.Batch(rows, *weights_and_ids[::-1])
    parameters = {name: getattr(layer, name) for name in _EXPERTS_ARGUMENTS}
    measure = run_ranks.measure if arguments.ranks else _measure
    details, deviation = measure(arguments, shape, batch, parameters)
    tolerance = reference.tolerance(dtype, layer.quantize_activations)
    correct = deviation.within(tolerance)
    lines = {
        "layer": "{}: H={}, I={}, E={}, K={}, {}".format(*shape, dtype),
        "device": f"{device} ({devices.info(device).name})",
        **weights,
        **details,
        "check": f"{'ok' if correct else 'WRONG'}: error {deviation} (allowed: {tolerance})",
    }
    print_lines(lines)
    return 0 if correct else 1


def _checked_shape(arguments: argparse.Namespace) -> workload.Shape:
    """Refuses all that it can before the layer is made or downloaded."""
    ranks, tokens = arguments.ranks, arguments.tokens
    for name, default in _ACROSS_RANKS.items():
        if ranks is None and getattr(arguments, name) != default:
            raise ValueError(f"expected --ranks to be given with --{name}")
    if arguments.model is None and arguments.layer != 0:
        raise ValueError("expected --model to be given with --layer")
    options.check_kernel("--kernel", arguments.kernel, arguments.device)
    shape = arguments.shape or workload.SHAPES[_DEFAULT_SHAPE]
    if arguments.model is not None:
        settings = settings_of(Checkpoint(arguments.model).config, arguments.layer)
        hidden = settings.get("latent_size") or settings["hidden_size"]
        sizes = hidden, *(settings[name] for name in ("intermediate_size", "num_experts", "top_k"))
        shape = workload.Shape(f"{arguments.model}, layer {arguments.layer}", *sizes)
    options.check_shape(shape, tokens)
    if ranks is not None:
        options.check_ranks(ranks, shape)
        options.check_buffer(ranks, shape, tokens, arguments.balance)
        options.rank_devices(arguments)
    options.check_memory(arguments, shape, (ranks or 1) * tokens, arguments.model is not None)
    return shape


def _layer(arguments: argparse.Namespace, shape: workload.Shape) -> tuple[MoE, torch.dtype]:
    """With the type of its input."""
    model, device, dtype = arguments.model, arguments.device, arguments.dtype
    if model is None:
        dtype = dtype or torch.bfloat16
        return MoE(*shape[1:], device=device, dtype=dtype), dtype
    layer = MoE.from_pretrained(model, arguments.layer, device=device, dtype=dtype)
    return layer, dtype or LayerSource(Checkpoint(model), arguments.layer).dtype(0)


def _quantize(layer: MoE, wanted: str | None) -> dict[str, str]:
    """Gives plain experts the wanted format. Returns a line on quantised ones."""
    format = workload.Matrices(layer.gate_up, layer.down).format
    if wanted is not None and wanted != format:
        if format != workload.PLAIN:
            raise ValueError(f"expected --format to be {format} like the checkpoint, got {wanted}")
        layer.quantize(format := wanted, shared=False)
        layer.quantize_activations = workload.rounds_activations(format)
    size = (layer.gate_up.nbytes + layer.down.nbytes) / 2**20
    activations = ", with fp8 activations" if layer.quantize_activations else ""
    return (
        {} if format == workload.PLAIN else {"weights": f"{format}, {size:,.1f} MiB{activations}"}
    )


def _measure(
    arguments: argparse.Namespace,
    shape: workload.Shape,
    batch: workload.Batch,
    parameters: dict[str, Any],
) -> tuple[dict[str, str], reference.Deviation]:
    device, tokens = arguments.device, arguments.tokens
    plan = plan_experts(*batch, **parameters, kernel=arguments.kernel)
    call = partial(experts, *batch, **parameters, kernel=arguments.kernel)
    seconds, (y,) = timing.measure([call], device, timing.Budget.for_cell(device, tokens))
    sample = workload.sample(tokens, device)
    expected = reference.experts(*batch.take(sample), **parameters)

    rows = batch.ids.flatten().bincount(minlength=shape.experts)
    expert_bytes = (parameters["gate_up"].nbytes + parameters["down"].nbytes) // shape.experts
    flops, touched = shape.flops(tokens), expert_bytes * len(batch.ids.unique())
    lines = {
        "tokens": f"{tokens}, {int(rows.min())} to {int(rows.max())} rows an expert",
        "kernels": f"{plan.gate_up}, {plan.down}; workspace {plan.workspace_bytes / 2**20:.1f} MiB",
        "time": f"{seconds * 1e6:,.1f} us for the experts: {flops / seconds / 1e12:.3g} TFLOP/s,"
        f" {touched / seconds / 1e9:.1f} GB/s of weights",
    }
    return lines, reference.deviation(y[sample], expected)
