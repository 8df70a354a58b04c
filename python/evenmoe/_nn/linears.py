"""Changes how a layer's dense parts multiply, whatever wraps or hooks them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from evenmoe._experts.unfused import invariant_linear


def call_in_fp32(router: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False), _LinearInFp32():
        return router(x.float())


def call_invariantly(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """PyTorch's own matmuls choose their order of summation by the number of rows."""
    with _InvariantLinear():
        return layer(x)


class _LinearInFp32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = [None if each is None else each.float() for each in args]
        return func(*args, **(kwargs or {}))


class _InvariantLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            func = invariant_linear
        return func(*args, **(kwargs or {}))
