"""Tensors that every rank of a group can address.

``device`` is by default the current GPU, or the CPU where there is none. ``local_rank`` is the
caller's rank in the group, not a device's index. The creators are collective, and their tensors
start as zeros. A rank's chunk lives as long as any rank keeps a view of it.
"""

from evenmoe.ep._memory import (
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
