"""Reads checkpoints. Hosts and tools may use the names below, and nothing else of this package."""

from evenmoe._checkpoint.config import Config
from evenmoe._checkpoint.encodings import BLOCK, GPT_OSS, Encoding, Field
from evenmoe._checkpoint.families import activation_of, check_fixed_keys, settings_of
from evenmoe._checkpoint.fp8_grids import block_fp8, check_fp8, check_unambiguous
from evenmoe._checkpoint.headers import FLOATS, Header, check_tensor
from evenmoe._checkpoint.layer_source import LayerSource
from evenmoe._checkpoint.matching import check_unquantized, find_stack, quantized_matrices
from evenmoe._checkpoint.messages import shown
from evenmoe._checkpoint.reader import INDEX, SINGLE, Checkpoint
from evenmoe._checkpoint.schemes import Scheme, scheme_beside, scheme_in
from evenmoe._checkpoint.stack import EXPERT, Stack, narrowed

TRACE_SHAPE_KEY = "evenmoe.shape"  # In a recorded routing trace's metadata: "H,I,E,K".

__all__ = [
    "BLOCK",
    "EXPERT",
    "FLOATS",
    "GPT_OSS",
    "INDEX",
    "SINGLE",
    "TRACE_SHAPE_KEY",
    "Checkpoint",
    "Config",
    "Encoding",
    "Field",
    "Header",
    "LayerSource",
    "Scheme",
    "Stack",
    "activation_of",
    "block_fp8",
    "check_fixed_keys",
    "check_fp8",
    "check_tensor",
    "check_unambiguous",
    "check_unquantized",
    "find_stack",
    "narrowed",
    "quantized_matrices",
    "scheme_beside",
    "scheme_in",
    "settings_of",
    "shown",
]
