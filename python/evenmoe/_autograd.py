"""When a gradient is wanted, and which are refused."""

import torch
from torch import Tensor

from evenmoe._library import check_type, complaint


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


def check_grad_buffer(
    operation: str, argument: str, buffer: Tensor, name: str, parameter: object
) -> None:
    """Refuses at the forward call what the core would refuse halfway through a backward pass."""

    def refusal(rule: str, got: object) -> ValueError:
        return ValueError(complaint(operation, argument, rule, got))

    check_type(operation, argument, buffer, Tensor)
    if parameter is None:
        raise refusal(f"be None like {name}", "a tensor")
    if not isinstance(parameter, Tensor):
        raise refusal("be None, as quantised weights are frozen", "a tensor")
    if buffer.dtype != torch.float32:
        raise TypeError(complaint(operation, argument, "be float32", buffer.dtype))
    if buffer.shape != parameter.shape:
        raise refusal(f"have shape {list(parameter.shape)}", list(buffer.shape))
    if buffer.device != parameter.device:
        raise refusal(f"be on {parameter.device} like {name}", buffer.device)
    if buffer.requires_grad:
        raise refusal("need no gradient", "one that does")
    matrices = buffer.dim() == 3
    if not (buffer.is_contiguous() or (matrices and buffer.mT.is_contiguous())):
        rule = "be contiguous, or the transpose of that" if matrices else "be contiguous"
        raise refusal(rule, f"strides {list(buffer.stride())}")
