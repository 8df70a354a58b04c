"""Measures each format on trained weights, and prints a Markdown table; exits with 1 on a mismatch.

    python benchmarks/formats.py                      # perplexities
    python benchmarks/formats.py --save layers.pt     # also keeps some layers and their inputs
    python benchmarks/formats.py --layers layers.pt   # each kernel's error on those

A dense SwiGLU model is an MoE whose tokens pick every expert, so each MLP of a small one is cut
into experts along its inner width. The text is the Python language reference in the standard
library.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

import evenmoe
from evenmoe._tools import reference
from evenmoe._tools.cli.options import add_device
from evenmoe._torch import devices

EXPERTS, WINDOW, SAVED_TOKENS = 6, 512, 192


class Recipe(NamedTuple):
    format: str
    symmetric: bool = True
    fp8_activations: bool = False

    def __str__(self) -> str:
        zeros, rows = (
            ", zero points" * (not self.symmetric),
            ", fp8 activations" * self.fp8_activations,
        )
        return f"`{self.format}`{zeros}{rows}"

    def quantize(self, *matrices: Tensor) -> list[evenmoe.QuantizedTensor]:
        return [evenmoe.quantize(each, self.format, symmetric=self.symmetric) for each in matrices]


RECIPES = [
    *map(Recipe, ["int8_channel", "fp8_channel", "fp8_block", "fp8_block_g32", "mxfp8"]),
    Recipe("int4_g32", symmetric=False),
    *map(Recipe, ["nvfp4", "int4_g32"]),
    Recipe("int4", symmetric=False),
    *map(Recipe, ["int4", "mxfp4"]),
    *(Recipe(name, fp8_activations=True) for name in ("fp8_channel", "fp8_block", "int4", "mxfp4")),
]


def cut(mlp: Any) -> tuple[Tensor, Tensor]:
    """gate_up and down."""
    gate, up = (each.weight.unflatten(0, (EXPERTS, -1)) for each in (mlp.gate_proj, mlp.up_proj))
    down = mlp.down_proj.weight.unflatten(1, (EXPERTS, -1)).transpose(0, 1)
    return torch.cat([gate, up], 1), down.contiguous()


def every_expert(run: Callable[..., Tensor], matrices: Any, x: Tensor, **options: Any) -> Tensor:
    rows = x.flatten(0, -2)
    ids = torch.arange(EXPERTS, device=x.device).expand(len(rows), -1)
    return run(rows, ids, torch.ones_like(ids).float(), *matrices, **options).view(x.shape)


def dense(gate_up: Tensor, down: Tensor, x: Tensor) -> Tensor:
    """In plain PyTorch."""
    gate, up = (x @ gate_up.flatten(0, 1).T).unflatten(-1, (EXPERTS, 2, -1)).unbind(-2)
    return torch.matmul((torch.nn.functional.silu(gate) * up).flatten(-2), down.mT.flatten(0, 1))


def perplexities(arguments: argparse.Namespace, device: torch.device) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    text = "".join(topics[name] for name in sorted(topics))[: 20 * arguments.tokens]
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    windows = torch.tensor(ids[: arguments.tokens // WINDOW * WINDOW], device=device).view(
        -1, WINDOW
    )
    mlps = [layer.mlp for layer in model.to(device).model.layers]
    matrices = list(map(cut, mlps))

    def perplexity(forwards: list[Callable[[Tensor], Tensor]]) -> str:
        for mlp, forward in zip(mlps, forwards, strict=True):
            mlp.forward = forward
        losses = [model(window[None], labels=window[None]).loss for window in windows]
        return f"{torch.stack(losses).mean().exp():.2f}"

    inputs: dict[Any, Tensor] = {}

    def remember(mlp: Any, given: tuple[Tensor]) -> None:
        inputs.setdefault(mlp, given[0])

    for mlp in mlps:
        mlp.register_forward_pre_hook(remember)
    plain = perplexity([partial(dense, *each) for each in matrices])
    if arguments.save:
        chosen = range(2, len(mlps), len(mlps) // 3)
        torch.save(
            {at: (inputs[mlps[at]][0, :SAVED_TOKENS].clone(), *matrices[at]) for at in chosen},
            arguments.save,
        )

    print("| Format | Bits per weight | Perplexity | Dequantised |\n|---|--:|--:|--:|")
    ours = perplexity([partial(every_expert, evenmoe.experts, each) for each in matrices])
    print(f"| bf16 | 16 | {ours} | {plain} |", flush=True)
    for recipe in RECIPES:
        packed = [recipe.quantize(*each) for each in matrices]
        bits = 8 * sum(q.nbytes for q in packed[0]) / sum(each.numel() for each in matrices[0])
        run = partial(evenmoe.experts, quantize_activations=recipe.fp8_activations)
        ours = perplexity([partial(every_expert, run, each) for each in packed])
        values = ([q.dequantize(torch.bfloat16) for q in each] for each in packed)
        plain = perplexity([partial(dense, *each) for each in values])
        print(f"| {recipe} | {bits:.2f} | {ours} | {plain} |", flush=True)


def errors(layers: Any, recipe: Recipe, kernel: str) -> Iterator[tuple[float, bool]]:
    """Against float64 on the same weights, in each layer that the kernel takes."""
    options = {"quantize_activations": recipe.fp8_activations}
    for x, *matrices in layers.values():
        packed = recipe.quantize(*matrices)
        try:
            y = every_expert(evenmoe.experts, packed, x, kernel=kernel, **options)
        except evenmoe.InapplicableError:
            continue
        deviation = reference.deviation(y, every_expert(reference.experts, packed, x, **options))
        yield deviation.rms, deviation.within(reference.tolerance(x.dtype, recipe.fp8_activations))


def kernel_errors(path: str, device: torch.device) -> bool:
    layers = torch.load(path, map_location=device, weights_only=True)
    kernels, passed = devices.experts_kernels(device), True
    print(f"| Format | {' | '.join(kernels)} |\n|---|{'--:|' * len(kernels)}")
    for recipe in RECIPES:
        cells = []
        for kernel in kernels:
            found = list(errors(layers, recipe, kernel))
            within = all(ok for _, ok in found)
            passed &= within
            cells.append(f"{max(found)[0]:.2%}{' (too far)' * (not within)}" if found else "")
        print(f"| {recipe} | {' | '.join(cells)} |", flush=True)
    return passed


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--save", metavar="FILE")
    parser.add_argument("--layers", metavar="FILE")
    add_device(parser)
    arguments = parser.parse_args()
    device = arguments.device
    if arguments.layers:
        return 0 if kernel_errors(arguments.layers, device) else 1
    perplexities(arguments, device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
