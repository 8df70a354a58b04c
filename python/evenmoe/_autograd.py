"""When a gradient is wanted, and which are refused."""

import torch
from torch import Tensor


def wants_gradient(*args: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(arg, Tensor) and arg.requires_grad for arg in args
    )


def refuse_second_order(operation: str) -> None:
    """For a backward pass, whose results would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{operation}: evenmoe has no double backward, which create_graph=True asks for"
        )
