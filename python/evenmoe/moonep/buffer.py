"""Tensors that every rank of a group can address: those of ``evenmoe.ep.buffer``."""

from evenmoe.ep.buffer import (
    create_nvl_dist_multicast_tensor,
    create_nvl_dist_tensor,
    create_nvl_single_owner_tensor,
    get_multicast_granularity,
    get_vmm_granularity,
    pad_dim0_for_alignment,
    pad_to_granularity,
)

__all__ = [
    "create_nvl_dist_multicast_tensor",
    "create_nvl_dist_tensor",
    "create_nvl_single_owner_tensor",
    "get_multicast_granularity",
    "get_vmm_granularity",
    "pad_dim0_for_alignment",
    "pad_to_granularity",
]
