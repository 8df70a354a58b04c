"""Expert parallelism: the ranks of a served layer, and the buffer that its model shares."""

import weakref
from typing import Any, NamedTuple

import torch

from evenmoe._serving.checks import require
from evenmoe.ep._buffer import Buffer

# The rows that a rank multiplies while an expert is copied, as a buffer assumes by default.
COPY_COST = 1667


class Ranks(NamedTuple):
    """Those that split a layer's experts evenly, in order.

    Attributes:
        group: Their process group, which has ``size`` ranks and this one as ``rank``.
        sharing: How many consecutive ranks are given the same tokens. The engine sums their
            results, as it does for tensor parallelism.
        graphs_off: If the engine will capture CUDA graphs, the option that stops it.
    """

    group: Any
    rank: int
    size: int
    sharing: int
    graphs_off: str | None

    def share_of(self, start: int, stop: int) -> slice:
        """Of these tokens, those that this rank sends."""
        place, count = self.rank % self.sharing, stop - start
        return slice(*(start + count * each // self.sharing for each in (place, place + 1)))


_buffers = weakref.WeakValueDictionary[tuple[Any, ...], Buffer]()


def buffer_for(
    switch: str,
    ranks: Ranks,
    sizes: tuple[int, int, int, int],
    device: torch.device,
    dtype: torch.dtype,
) -> Buffer:
    """Collective. ``sizes`` are S, H, K and E, and layers with equal ones share a buffer."""
    key, group = (id(ranks.group), sizes, device, dtype), ranks.group
    buffer = _buffers.get(key)
    # A rank may still have that of a model which the others have collected.
    held = torch.tensor(buffer is not None, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(held, torch.distributed.ReduceOp.MIN, group)
    if buffer is None or not held.item():
        buffer = _buffers[key] = Buffer(
            *sizes, ranks.size, group=group, device=device, dtype=dtype, balance="auto"
        )
    can_capture = buffer.transport == "symmetric" or ranks.graphs_off is None
    rule = f"share memory (one host with NVLink), or else run with {ranks.graphs_off}"
    require(switch, can_capture, "the expert-parallel ranks", rule, "ranks that cannot")
    return buffer
