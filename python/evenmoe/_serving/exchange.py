"""Expert parallelism: the ranks of a served layer, and the buffer that its model shares."""

import weakref
from typing import Any, NamedTuple

import torch

from evenmoe._serving.checks import require
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._shared_buffers import Settings

# The rows that a rank multiplies while an expert is copied, as a buffer assumes by default.
COPY_COST = 1667
_FEWEST_SLOTS = 4  # A usual plan gives a rank one or two replicas.
_DECODING_TOKENS = 64
_LATENCY_PLACES = 1024  # The most R * S that the latency path takes.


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


def leanest_pool(
    sizes: tuple[int, int, int, int], ranks: int, expert_bytes: int, row_bytes: int
) -> int:
    """The max_replicas that takes the least memory, of those that leave the planner some room."""
    settings = Settings(*sizes, "auto", None)
    own = settings.experts // ranks

    def memory(slots: int) -> int:
        rows = settings._replace(max_replicas=slots).capacity(ranks)
        return slots * expert_bytes + rows * row_bytes

    return min(range(max(own // 4, min(own, _FEWEST_SLOTS)), own + 1), key=memory)


def decoding_tokens(ranks: Ranks) -> int:
    """The S of a buffer for the latency path; 0 if the ranks need none, or are too many."""
    return (
        0 if ranks.sharing == ranks.size else min(_DECODING_TOKENS, _LATENCY_PLACES // ranks.size)
    )


def buffer_for(
    switch: str,
    ranks: Ranks,
    sizes: tuple[int, int, int, int],
    device: torch.device,
    dtype: torch.dtype,
    **options: Any,
) -> Buffer:
    """Collective. ``sizes`` are S, H, K and E. Layers with equal ones share the first's buffer."""
    key, group = (id(ranks.group), sizes, device, dtype), ranks.group
    buffer = _buffers.get(key)
    # A rank may still have that of a model which the others have collected.
    held = torch.tensor(buffer is not None, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(held, torch.distributed.ReduceOp.MIN, group)
    if buffer is None or not held.item():
        buffer = _buffers[key] = Buffer(
            *sizes, ranks.size, group=group, device=device, dtype=dtype, balance="auto", **options
        )
    can_capture = buffer.transport == "symmetric" or ranks.graphs_off is None
    rule = f"share memory (one host with NVLink), or else run with {ranks.graphs_off}"
    require(switch, can_capture, "the expert-parallel ranks", rule, "ranks that cannot")
    return buffer
