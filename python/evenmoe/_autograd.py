"""When a gradient is wanted, and which are refused."""

import torch
from torch import Tensor


def wants_gradient(*args: object) -> bool:
    if torch.is_grad_enabled():
        for arg in args:  # A generator, or isinstance() on None, would double the time.
            if arg is not None and isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def refuse_second_order(operation: str) -> None:
    """For a backward pass, whose results would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{operation}: evenmoe has no double backward, which create_graph=True asks for"
        )
