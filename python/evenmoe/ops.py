"""Building blocks of the layer, for use with other kernels."""

from evenmoe._ops.align import align_block_size, batched_align_block_size
from evenmoe._ops.grouped_mm import grouped_mm
from evenmoe._ops.matmul import MatmulPlan, grouped_matmul, plan_grouped_matmul
from evenmoe._ops.matmul_settings import (
    MatmulSettings,
    Precision,
    matmul_settings,
    reset_matmul_settings,
    set_matmul_settings,
)
from evenmoe._ops.routing import GatherIndex, Routing, RoutingData, ScatterIndex, routing
from evenmoe._ops.shuffle import combine_shuffling, split_shuffling
from evenmoe._ops.swiglu import swiglu

__all__ = [
    "GatherIndex",
    "MatmulPlan",
    "MatmulSettings",
    "Precision",
    "Routing",
    "RoutingData",
    "ScatterIndex",
    "align_block_size",
    "batched_align_block_size",
    "combine_shuffling",
    "grouped_matmul",
    "grouped_mm",
    "matmul_settings",
    "plan_grouped_matmul",
    "reset_matmul_settings",
    "routing",
    "set_matmul_settings",
    "split_shuffling",
    "swiglu",
]
