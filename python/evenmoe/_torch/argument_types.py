"""Names an argument of the wrong type, where PyTorch's dispatcher would print an op's schema."""

import numpy as np
import torch
from torch.compiler import is_compiling

from evenmoe._torch.library import check_type, error_message

_INTEGERS = (int, np.integer, torch.SymInt)
_ALIKE: dict[type, tuple[type, ...]] = {
    int: _INTEGERS,
    float: (float, np.floating, torch.SymFloat, *_INTEGERS),
    bool: (np.bool_, torch.SymBool, *_INTEGERS),
}


def check_types(operation: str, expected: type, /, **arguments: object) -> None:
    """NumPy's scalars pass for Python's, and integers for floats and flags."""
    if is_compiling():
        return
    for name, value in arguments.items():
        if not isinstance(value, _ALIKE.get(expected, ())):
            check_type(operation, name, value, expected)
        if isinstance(value, int) and value.bit_length() > 63:
            raise ValueError(error_message(operation, name, "fit in 64 bits", value))


def check_optional(operation: str, expected: type, /, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            check_types(operation, expected, **{name: value})


def check_precision(operation: str, precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise ValueError(error_message(operation, "precision", "be 'fp8' or None", repr(precision)))
