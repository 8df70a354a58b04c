"""Building blocks of the layer, for use with other kernels."""

from evenmoe._align import align_block_size, batched_align_block_size

__all__ = ["align_block_size", "batched_align_block_size"]
