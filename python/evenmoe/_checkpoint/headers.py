"""What is known of a saved tensor without reading it, and the check of that."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._torch.library import error_message

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


class Header(NamedTuple):
    """A type that nothing is read in keeps safetensors' name."""

    dtype: torch.dtype | str
    shape: Sequence[int]

    @classmethod
    def of(cls, entry: Any) -> "Header":
        """From a safetensors slice."""
        return cls(_TYPES.get(entry.get_dtype(), entry.get_dtype()), entry.get_shape())


def check_tensor(
    operation: str,
    name: str,
    found: Header | Tensor,
    types: Sequence[torch.dtype],
    *shapes: Sequence[int],
) -> None:
    """The tensor has one of the types and one of the shapes."""
    if found.dtype not in types:
        rule = "be " + " or ".join(str(dtype).removeprefix("torch.") for dtype in types)
        raise TypeError(error_message(operation, name, rule, found.dtype))
    allowed = [list(shape) for shape in shapes]
    if list(found.shape) not in allowed:
        rule = "have shape " + " or ".join(dict.fromkeys(map(str, allowed)))
        raise ValueError(error_message(operation, name, rule, list(found.shape)))
