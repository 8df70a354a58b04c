"""Real models' shapes, and random data for them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Shape(NamedTuple):
    name: str
    hidden: int
    inner: int
    experts: int
    top_k: int

    def flops(self, tokens: int) -> int:
        return 6 * tokens * self.top_k * self.hidden * self.inner

    def touched_bytes(self, ids: Tensor, dtype: torch.dtype) -> int:
        """The weights of the experts that have rows."""
        return len(ids.unique()) * 3 * self.hidden * self.inner * dtype.itemsize


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen", 2048, 768, 128, 8),
        Shape("mixtral", 4096, 14336, 8, 2),
        Shape("gptoss", 2880, 2880, 32, 4),
        Shape("dsv3", 7168, 2048, 32, 8),  # One rank's eighth of the 256 experts.
        Shape("granite", 1536, 512, 40, 8),
        Shape("olmoe", 2048, 1024, 64, 8),
    )
}


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor

    def take(self, tokens: Tensor) -> "Batch":
        return Batch(self.x[tokens], self.ids[tokens], self.weights[tokens])


class Matrices(NamedTuple):
    gate_up: Tensor
    down: Tensor


def random_batch(shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device) -> Batch:
    logits, ids = torch.randn(tokens, shape.experts, device=device).topk(shape.top_k)
    x = torch.randn(tokens, shape.hidden, dtype=dtype, device=device)
    return Batch(x, ids.int(), logits.softmax(1))


def empty_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> Matrices:
    _, hidden, inner, experts, _ = shape
    return Matrices(
        torch.empty(experts, 2 * inner, hidden, dtype=dtype, device=device),
        torch.empty(experts, hidden, inner, dtype=dtype, device=device),
    )


def random_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Matrices]:
    """Two copies, so that no call finds its weights in a cache. Their experts differ."""
    first = empty_matrices(shape, dtype, device)
    for matrices in first:
        matrices.normal_(std=matrices.shape[2] ** -0.5)
    return [first, Matrices(*(matrices.roll(1, 0) for matrices in first))]


def sample(tokens: int, device: torch.device) -> Tensor:
    """The tokens to check, the first and last among them. float64 is slow on a CPU."""
    count = min(tokens, 64 if device.type == "cuda" else 4)
    return torch.tensor(
        [i * (tokens - 1) // max(count - 1, 1) for i in range(count)], device=device
    )
