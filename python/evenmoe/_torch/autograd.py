"""When a gradient is wanted, and which are refused."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from evenmoe._torch.library import check_type, error_message


def wants_gradient(*args: object) -> bool:
    if torch.is_grad_enabled():
        for arg in args:  # A generator, or isinstance() on None, would double the time.
            if arg is not None and isinstance(arg, Tensor) and arg.requires_grad:
                return True
    return False


def is_traced(tensor: Tensor) -> bool:
    """Whether the pass that got this tensor is being recorded, to run later."""
    return torch.compiler.is_compiling() or (type(tensor) is not Tensor and is_fake(tensor))


def let_change(buffers: Sequence[Tensor | None]) -> None:
    """Tells the compiler, which saves them, that other passes may add to these in the meantime."""
    for buffer in buffers:
        if buffer is None or not is_traced(buffer):
            continue
        from torch.fx.experimental.proxy_tensor import _get_proxies

        for tensor in (buffer, buffer._base):
            for proxy in () if tensor is None else _get_proxies(tensor):
                proxy.node.meta["saved_tensor_with_no_vc_check"] = True


def asked_for(ctx: Any, inputs: Sequence[Tensor | None], grad: Tensor) -> list[bool]:
    """``ctx.needs_input_grad``, less what this pass leaves out by naming its ``inputs``.

    ``inputs`` are the op's first arguments, with None for all that are not tensors.
    """
    wanted = list(ctx.needs_input_grad)
    if is_traced(grad) or _is_whole_pass():
        return wanted
    present = (position for position, tensor in enumerate(inputs) if tensor is not None)
    for position, (node, _) in zip(present, ctx.next_functions, strict=False):
        wanted[position] = wanted[position] and _is_reached(node)
    return wanted


def compiled_pass_asks_for(operation: str, parameter: Tensor) -> bool:
    """The same from inside a compiled backward pass, which is one node for all its inputs."""
    if _is_whole_pass() or (graph := torch._C._current_autograd_node()) is None:
        return True
    edges = [edge for edge in graph.next_functions if edge[0] is not None]
    # The graph may have cast the parameter, or derived it from several of its inputs.
    candidates = (
        [node for node, _ in edges if _accumulates(node, parameter)]
        or [node for node, at in edges if _numel(node, at) == parameter.numel()]
        or [node for node, _ in edges]
    )
    answers = set(map(_is_reached, candidates))
    if len(answers) > 1:
        raise NotImplementedError(
            f"{operation}: cannot tell whether this backward pass asks for a parameter that has a"
            " gradient buffer; pass it to the compiled function as it is, and not cast or derived"
        )
    return answers.pop()


def _is_whole_pass() -> bool:
    """Reentrant checkpoints have the same question."""
    return bool(torch.autograd._is_checkpoint_valid())


def _is_reached(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # Only for a leaf whose gradient torch.autograd.grad returns.
        return True


def _accumulates(node: Any, parameter: Tensor) -> bool:
    leaf = getattr(node, "variable", None)
    leaf = getattr(leaf, "_local_tensor", leaf)  # Of a DTensor.
    return leaf is not None and leaf.data_ptr() == parameter.data_ptr()


def _numel(node: Any, position: int) -> int:
    return math.prod(node._input_metadata[position].shape)


def refuse_tangents(operation: str, *args: object) -> None:
    """PyTorch takes an op without a forward-mode derivative for a constant."""
    if forward_ad._current_level < 0:
        return
    for arg in args:
        if isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
            raise NotImplementedError(
                f"{operation}: evenmoe has no forward-mode derivative, which a dual tensor asks for"
            )


def refuse_second_order(operation: str) -> None:
    """For a backward pass, whose results would otherwise pass for constants."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{operation}: evenmoe has no double backward, which create_graph=True asks for"
        )


def new_gradient(parameter: Tensor, accumulate: bool = False) -> Tensor:
    """Oriented like the parameter, so that autograd takes it for ``.grad`` without a copy."""
    if parameter.dim() == 3 and parameter.stride(1) < parameter.stride(2):
        return new_gradient(parameter.mT, accumulate).mT
    if accumulate:
        return parameter.new_zeros(parameter.shape, dtype=torch.float32)
    return parameter.new_empty(parameter.shape)


def usual_layout(matrix: Tensor) -> Tensor:
    """Or the layout that autograd happens to pass would choose the kernels, and so the bits."""
    if matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def check_grad_buffer(
    operation: str, argument: str, buffer: Tensor, name: str, parameter: object
) -> None:
    """Refuses at the forward call what the core would refuse halfway through a backward pass."""

    def refusal(rule: str, got: object) -> ValueError:
        return ValueError(error_message(operation, argument, rule, got))

    check_type(operation, argument, buffer, Tensor)
    if parameter is None:
        raise refusal(f"be None like {name}", "a tensor")
    if not isinstance(parameter, Tensor):
        raise refusal("be None, as quantised weights are frozen", "a tensor")
    if buffer.dtype != torch.float32:
        raise TypeError(error_message(operation, argument, "be float32", buffer.dtype))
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
