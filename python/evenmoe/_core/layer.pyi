"""The tuples are the records of evenmoe._experts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from evenmoe._core.handles import Dlpack as Dlpack
from evenmoe._core.handles import Stream, Workspace

_Record: TypeAlias = tuple[Any, ...]
_Allocate: TypeAlias = Callable[[int], Tensor]  # Gives a workspace of so many bytes.

def try_experts(
    dlpack: Dlpack,
    request: _Record,
    out: Tensor | None,
    workspace: Workspace | None,
    grad_enabled: bool,
    stream: Stream,
    /,
) -> Tensor | None: ...
def plan_experts(
    dlpack: Dlpack, request: _Record, peers: _Record | None, /
) -> tuple[str, str, int]: ...
def experts(
    dlpack: Dlpack,
    request: _Record,
    out_and_pre_activation: tuple[Tensor, Tensor | None],
    peers: _Record | None,
    allocate: _Allocate,
    stream: Stream,
    /,
) -> None: ...
def experts_backward(
    dlpack: Dlpack,
    request: _Record,
    pre_activation: Tensor,
    grad: Tensor,
    gradients: Sequence[Tensor | None],
    accumulate: bool,
    peers: _Record | None,
    allocate: _Allocate,
    stream: Stream,
    /,
) -> None: ...
def project(
    dlpack: Dlpack, request: _Record, out: Tensor, allocate: _Allocate, stream: Stream, /
) -> None: ...
def project_backward(
    dlpack: Dlpack,
    request: _Record,
    grad: Tensor,
    gradients: Sequence[Tensor | None],
    allocate: _Allocate,
    stream: Stream,
    /,
) -> None: ...
