"""Registers operations with PyTorch, and adapts its tensors and streams to the core."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import _C, Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from evenmoe import _core

_library = torch.library.Library("evenmoe", "DEF")
# The compiler's cache on disk knows an op only by its name, and would give it the backward graph
# and the shapes of the release that was installed before.
_OVERLOAD = "v" + re.sub(r"\W", "_", _core.version)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    *,
    ordered: bool = False,
) -> Callable[..., Any]:
    """Registers one kernel for all devices. An op that only fills its arguments needs no fake.

    The compiler neither drops, merges nor reorders calls of ``ordered`` ops, which must be
    functional.
    """
    name, signature = schema.split("(", 1)
    _library.define(f"{name}.{_OVERLOAD}({signature}", tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(getattr(torch.ops.evenmoe, name), _OVERLOAD)
    _library.impl(op, kernel, "CompositeExplicitAutograd")
    names = [argument.name for argument in op._schema.arguments]
    operation = name.removesuffix("_out").removesuffix("_training")

    def checked_fake(*args: Any) -> Any:
        # One meta tensor among real ones also leads here, and must not pass for a result.
        for argument, value in zip(names, args, strict=True):
            if isinstance(value, Tensor) and value.device != args[0].device:
                rule = f"be on {args[0].device} like {names[0]}"
                raise ValueError(error_message(operation, argument, rule, value.device))
        return fake(*args) if fake else None

    torch.library.register_fake(op, checked_fake, lib=_library)
    if ordered:
        torch.library._register_effectful_op(op, EffectType.ORDERED, lib=_library)
    return op  # type: ignore[no-any-return]


def define_backward(op: Any, backward: Callable[..., Any], remember: Callable[..., None]) -> None:
    """For an op of ``define``."""
    torch.library.register_autograd(op, backward, setup_context=remember, lib=_library)


def is_plain_eager(leader: Tensor) -> bool:
    """Whether nothing would see an op, so that a call may go round the dispatcher.

    It does so through one of the core's ``try_`` functions, which decline all but plain tensors.
    """
    return not (
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or type(leader) not in _PLAIN_TYPES
        or leader.is_meta  # The core would decline it too, but only after a slow exception.
    )


def error_message(operation: str, argument: str, expected: str, got: object) -> str:
    """An error message in the core's words."""
    return f"{operation}: expected {argument} to {expected}, got {got}"


def check_type(operation: str, argument: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        rule = f"be of type {expected.__name__}"
        raise TypeError(error_message(operation, argument, rule, type(value).__name__))
    if expected is Tensor:
        check_dense(operation, argument, value)


def check_dense(operation: str, argument: str, value: object) -> None:
    if isinstance(value, Tensor) and (value.is_nested or value.layout != torch.strided):
        got = "a nested one" if value.is_nested else f"layout {value.layout}"
        raise TypeError(error_message(operation, argument, "be a dense tensor", got))


def stream_of(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_cuda:
        # torch.cuda.current_stream() builds an object, which takes longer than a launch.
        return torch._C._cuda_getCurrentRawStream(tensor.get_device()), 0
    return 0, torch.get_num_threads()


def check_workspace(operation: str, workspace: Tensor, x: Tensor) -> None:
    """The core gets only its address and size."""
    if workspace.device != x.device:
        rule = f"be on {x.device} like x"
        raise ValueError(error_message(operation, "workspace", rule, workspace.device))
    if not workspace.is_contiguous():
        strides = f"strides {list(workspace.stride())}"
        raise ValueError(error_message(operation, "workspace", "be contiguous", strides))


def mark_written(*tensors: Tensor) -> None:
    """Lets autograd notice if a caller's buffer had been saved for some backward pass."""
    if not is_compiling():
        torch.autograd.graph.increment_version(tensors)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a matmul as autocast would have them."""
    if not _C._is_any_autocast_enabled():
        return tensors
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(tensor.to(dtype) if tensor.dtype in eligible else tensor for tensor in tensors)
