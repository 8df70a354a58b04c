"""Reads checkpoints. Hosts and tools may use the names below, and nothing else of this package."""

from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.families import activation_of, check_fixed_keys, settings_of
from evenmoe._checkpoint.layer_source import LayerSource
from evenmoe._checkpoint.messages import shown
from evenmoe._checkpoint.reader import INDEX, SINGLE, Checkpoint
from evenmoe._checkpoint.schemes import (
    BLOCK,
    FLOATS,
    MX_BLOCK_BYTES,
    block_fp8,
    check_fp8,
    check_headers,
    check_tensor,
    check_unambiguous,
    has_ue8m0_scales,
    method_of,
    mx_shapes,
)

TRACE_SHAPE_KEY = "evenmoe.shape"  # In a recorded routing trace's metadata: "H,I,E,K".

__all__ = [
    "BLOCK",
    "FLOATS",
    "INDEX",
    "MX_BLOCK_BYTES",
    "SINGLE",
    "TRACE_SHAPE_KEY",
    "Checkpoint",
    "Config",
    "LayerSource",
    "activation_of",
    "block_fp8",
    "check_fixed_keys",
    "check_fp8",
    "check_headers",
    "check_tensor",
    "check_unambiguous",
    "has_ue8m0_scales",
    "method_of",
    "mx_shapes",
    "settings_of",
    "shown",
]
