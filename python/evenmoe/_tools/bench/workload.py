"""Real models' shapes, and random data for them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import QuantizedTensor, quantize
from evenmoe._quant import FORMATS, name_of
from evenmoe._tools.bench import skew

PLAIN = "bf16"  # Among formats, weights that are not quantised, whatever their float type.
ACTIVATIONS = "plain", "fp8"
_MAX_COPIES = 16


class Shape(NamedTuple):
    name: str
    hidden: int
    inner: int
    experts: int
    top_k: int

    def flops(self, tokens: int) -> int:
        return 6 * tokens * self.top_k * self.hidden * self.inner


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen", 2048, 768, 128, 8),
        Shape("mixtral", 4096, 14336, 8, 2),
        Shape("gptoss", 2880, 2880, 32, 4),
        Shape("dsv3", 7168, 2048, 32, 8),  # One rank's eighth of the 256 experts.
        Shape("granite", 1536, 512, 40, 8),
        Shape("olmoe", 2048, 1024, 64, 8),
        Shape("qwen235", 4096, 1536, 128, 8),
        Shape("mixtral22", 6144, 16384, 8, 2),
        Shape("gptoss120", 2880, 2880, 128, 4),
        Shape("dsv3full", 7168, 2048, 256, 8),
        Shape("kimi", 7168, 2048, 48, 8),  # An eighth of Kimi K2.5's 384 experts.
        Shape("qwen35", 2048, 512, 256, 8),
    )
}


class Row(NamedTuple):
    """A shape with its weights in one format, and the skew of its routing, if any."""

    format: str
    shape: Shape
    maxvio: float | None = None
    activations: str | None = None  # One of ACTIVATIONS, or None for the format's usual ones.

    @property
    def rounded(self) -> bool:
        """Whether the activations are quantised."""
        return self.activations == "fp8" if self.activations else rounds_activations(self.format)

    @property
    def kind(self) -> str:
        """The format, and the activations if they are not its usual ones."""
        usual = self.rounded == rounds_activations(self.format)
        return self.format if usual else f"{self.format} x {self.activations}"

    @property
    def name(self) -> str:
        name = self.shape.name if self.kind == PLAIN else f"{self.kind} {self.shape.name}"
        return name if self.maxvio is None else f"{name}, maxvio {self.maxvio:g}"

    def expert_bytes(self, dtype: torch.dtype) -> int:
        """Of one expert, packed, with its scales."""
        one = empty_matrices(self.shape._replace(experts=1), dtype, torch.device("meta"))
        return sum(matrix.nbytes for matrix in one.in_format(self.format))

    def copies(self, tokens: int, dtype: torch.dtype, device: torch.device) -> int:
        """So many that twice a GPU's L2 cache is read between two calls on one copy."""
        if device.type == "cpu":
            return 2
        cache: int = torch.cuda.get_device_properties(device).L2_cache_size
        _, _, _, experts, top_k = self.shape
        touched = experts * (1 - (1 - top_k / experts) ** tokens) * self.expert_bytes(dtype)
        return min(1 + math.ceil(2 * cache / touched), _MAX_COPIES)


def rounds_activations(format: str) -> bool:
    """fp8 weights are served with fp8 activations, unless their blocks are smaller than 128."""
    row = FORMATS.get(format)
    return row is not None and row.elements[0].is_floating_point and (row.block[1] or 128) == 128


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor

    def take(self, tokens: Tensor) -> "Batch":
        return Batch(self.x[tokens], self.ids[tokens], self.weights[tokens])


class Matrices(NamedTuple):
    """Both are tensors, or QuantizedTensors of one format."""

    gate_up: Any
    down: Any

    @property
    def format(self) -> str:
        return name_of(self.down) if isinstance(self.down, QuantizedTensor) else PLAIN

    def in_format(self, format: str) -> "Matrices":
        return self if format == PLAIN else Matrices(*(quantize(each, format) for each in self))


Block = Callable[[Tensor, Tensor, Tensor], Tensor]  # From the parts of a Batch to the result.
Builder = Callable[[Matrices], Block]  # Takes a copy of the weights, outside the timed part.


def interleaved(gate_up: Tensor) -> Tensor:
    """With each gate row followed by its up row."""
    return torch.stack(gate_up.chunk(2, dim=-2), dim=-2).flatten(-3, -2)


def random_batch(shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device) -> Batch:
    logits, ids = torch.randn(tokens, shape.experts, device=device).topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, dtype=dtype, device=device)
    return Batch(x, ids.int(), logits.softmax(1))


def random_batches(
    row: Row, tokens: int, dtype: torch.dtype, device: torch.device, count: int
) -> list[Batch]:
    """If skewed, they have the same hot experts, and together come nearest to the row's maxvio."""
    batches = [random_batch(row.shape, tokens, dtype, device) for _ in range(count)]
    if row.maxvio is None:
        return batches
    router = skew.Router(count, tokens, row.shape.experts, row.shape.top_k, device)
    routings = router.find(row.maxvio).ids
    return [batch._replace(ids=ids.clone()) for batch, ids in zip(batches, routings, strict=True)]


def empty_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> Matrices:
    _, hidden, inner, experts, _ = shape
    return Matrices(
        torch.empty(experts, 2 * inner, hidden, dtype=dtype, device=device),
        torch.empty(experts, hidden, inner, dtype=dtype, device=device),
    )


def random_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> Matrices:
    both = empty_matrices(shape, dtype, device)
    return Matrices(*(each.normal_(std=each.shape[2] ** -0.5) for each in both))


def random_weights(
    row: Row, dtype: torch.dtype, device: torch.device, copies: int
) -> list[Matrices]:
    """Several copies, so that no call finds its weights in a cache. Their experts differ."""
    first = random_matrices(row.shape, dtype, device)
    return [
        Matrices(*(each.roll(shift, 0) if shift else each for each in first)).in_format(row.format)
        for shift in range(copies)
    ]


def sample(tokens: int, device: torch.device) -> Tensor:
    """The tokens to check, the first and last among them. float64 is slow on a CPU."""
    count = min(tokens, 64 if device.type == "cuda" else 4)
    return torch.tensor(
        [i * (tokens - 1) // max(count - 1, 1) for i in range(count)], device=device
    )
