"""Building blocks of the layer, for use with other kernels."""

from evenmoe._align import align_block_size, batched_align_block_size
from evenmoe._routing import GatherIndex, Routing, RoutingData, ScatterIndex, routing
from evenmoe._shuffle import combine_shuffling, split_shuffling
from evenmoe._swiglu import swiglu

__all__ = [
    "GatherIndex",
    "Routing",
    "RoutingData",
    "ScatterIndex",
    "align_block_size",
    "batched_align_block_size",
    "combine_shuffling",
    "routing",
    "split_shuffling",
    "swiglu",
]
