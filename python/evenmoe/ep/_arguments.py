"""Checks a buffer call's arguments under their Python names.

One call may be several of the core's, so all is checked before the first.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._torch.library import check_type, error_message
from evenmoe.ep._plan import MoonEPCommPlan, PlanSizes, sizes_of

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = (torch.int32, torch.int64)

_MAX_AXES = 4
_TYPE_OF_SIZE = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32, 8: torch.int64}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Check(NamedTuple):
    operation: str
    device: torch.device

    def error(self, name: str, expected: str, got: object) -> ValueError:
        return ValueError(error_message(self.operation, name, expected, got))

    def placed(self, name: str, value: Any) -> Tensor:
        check_type(self.operation, name, value, Tensor)
        tensor: Tensor = value
        if tensor.device != self.device:
            raise self.error(name, f"be on {self.device} like the buffer", tensor.device)
        return tensor

    def tensor(
        self, name: str, value: Any, dtypes: Sequence[torch.dtype], **axes: int | None
    ) -> Tensor:
        """An axis of size None may have any."""
        tensor = self.placed(name, value)
        if tensor.dtype not in dtypes:
            rule = "be " + " or ".join(map(type_name, dtypes))
            raise TypeError(error_message(self.operation, name, rule, type_name(tensor.dtype)))
        sizes = zip(axes.values(), tensor.shape, strict=False)
        if tensor.dim() != len(axes) or any(size not in (None, got) for size, got in sizes):
            shape = ", ".join(a if size is None else f"{a}={size}" for a, size in axes.items())
            raise self.error(name, f"have shape [{shape}]", list(tensor.shape))
        return tensor

    def contiguous_rows(self, name: str, matrix: Tensor) -> None:
        if matrix.numel() > 0 and matrix.shape[1] > 1 and matrix.stride(1) != 1:
            raise self.error(name, "have contiguous rows", f"strides {list(matrix.stride())}")

    def alias(self, name: str, tensor: Tensor, view: Tensor, view_name: str, flag: str) -> None:
        if tensor.data_ptr() != view.data_ptr():
            raise self.error(name, f"alias {view_name}, since {flag} is set", "other memory")

    def plan(self, plan: object, sizes: PlanSizes) -> MoonEPCommPlan:
        if plan is None:
            raise ValueError(f"{self.operation}: plan is required: pass the one from dispatch")
        if not isinstance(plan, MoonEPCommPlan):
            rule = "be a MoonEPCommPlan (a plan is required)"
            raise TypeError(error_message(self.operation, "plan", rule, type(plan).__name__))
        if sizes_of(plan) != sizes:
            raise self.error("plan", f"have the buffer's {sizes}", sizes_of(plan))
        self.placed("plan", plan.dst)
        return plan

    def tensors(self, name: str, values: Iterable[Tensor]) -> list[Tensor]:
        if isinstance(values, Tensor) or not isinstance(values, Iterable):
            got = type(values).__name__
            raise TypeError(error_message(self.operation, name, "be a list of tensors", got))
        return [self.placed(f"{name}[{index}]", value) for index, value in enumerate(values)]

    def together(self, **values: Tensor | None) -> list[Tensor]:
        for name, value in values.items():
            if value is None:
                others = ", ".join(other for other in values if other != name)
                raise self.error(name, f"be given together with {others}", None)
        return [self.placed(name, value) for name, value in values.items()]


def flattened(tensor: Tensor) -> Tensor:
    """The core's views have few axes, and those within a contiguous expert do not matter."""
    if tensor.dim() > _MAX_AXES and tensor.is_contiguous():
        return tensor.flatten(1)
    return tensor


def flattened_pair(experts: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The same for [n, ...] and [R, B, ...] tensors, whose experts must keep one shape."""
    alike = slots.shape[2:] == experts.shape[1:]
    if slots.dim() > _MAX_AXES and alike and experts.is_contiguous() and slots[:1].is_contiguous():
        return experts.flatten(1), slots.flatten(2)
    return experts, slots


def opaque(tensor: Tensor) -> Tensor:
    """The same bytes, for an operation that only copies them."""
    tensor = flattened(tensor.detach())
    return tensor.view(_TYPE_OF_SIZE.get(tensor.itemsize, tensor.dtype))


def imported(memory: Any) -> Tensor:
    """The buffer's views outlive the mode in which they were first asked for."""
    with torch.inference_mode(False):
        return torch.from_dlpack(memory)  # type: ignore[attr-defined]
