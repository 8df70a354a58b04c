"""The C++ core. Arguments are positional; python/binding mirrors include/evenmoe."""

from typing import Any, TypeAlias

_Capsule: TypeAlias = Any  # A DLPack capsule, whose tensor the caller keeps alive.
_Workspace: TypeAlias = tuple[int, int]  # Address and bytes.
_Stream: TypeAlias = tuple[int, int]  # CUDA handle and CPU threads.

version: str
cuda_version: str

class InapplicableError(RuntimeError): ...
class PeerTimeoutError(RuntimeError): ...

class DeviceInfo:
    name: str
    processors: int
    compute_capability: int
    kernels: list[str]

def device_info(type: str, index: int, /) -> DeviceInfo: ...
def cuda_device_count() -> int: ...
def route(
    logits: _Capsule,
    bias: _Capsule | None,
    weights: _Capsule,
    ids: _Capsule,
    scoring: str,
    renormalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    stream: _Stream,
    /,
) -> None: ...

class AlignSizes:
    sorted_ids: int
    expert_ids: int
    workspace_bytes: int

class AlignOptions:
    def __init__(
        self,
        block_size: int,
        num_experts: int,
        pad_sorted_ids: bool,
        cap_length: bool,
        mark_unused: bool,
        ignore_invalid_experts: bool,
        /,
    ) -> None: ...

class BatchedAlignOptions:
    def __init__(self, block_size: int, capacity: int, /) -> None: ...

def align_sizes(picks: int, options: AlignOptions, /) -> AlignSizes: ...
def align_block_size(
    topk_ids: _Capsule,
    expert_map: _Capsule | None,
    sorted_ids: _Capsule,
    expert_ids: _Capsule,
    total: _Capsule,
    options: AlignOptions,
    workspace: _Workspace,
    stream: _Stream,
    /,
) -> None: ...
def batched_align_sizes(num_experts: int, options: BatchedAlignOptions, /) -> AlignSizes: ...
def batched_align_block_size(
    counts: _Capsule,
    sorted_ids: _Capsule,
    expert_ids: _Capsule,
    total: _Capsule,
    options: BatchedAlignOptions,
    workspace: _Workspace,
    stream: _Stream,
    /,
) -> None: ...

class ExpertsTensors:
    def __init__(
        self,
        x: _Capsule,
        ids: _Capsule,
        weights: _Capsule,
        gate_up: _Capsule,
        down: _Capsule,
        gate_up_bias: _Capsule | None,
        down_bias: _Capsule | None,
        out: _Capsule,
        /,
    ) -> None: ...

class ExpertsOptions:
    def __init__(
        self,
        kind: str,
        gated: bool,
        interleaved: bool,
        alpha: float,
        limit: float | None,
        up_offset: float,
        kernel: str,
        /,
    ) -> None: ...

class ExpertsPlan:
    gate_up: str
    down: str
    workspace_bytes: int

def plan_experts(tensors: ExpertsTensors, options: ExpertsOptions, /) -> ExpertsPlan: ...
def experts(
    tensors: ExpertsTensors, options: ExpertsOptions, workspace: _Workspace, stream: _Stream, /
) -> None: ...

class ProjectTensors:
    def __init__(
        self,
        x: _Capsule,
        ids: _Capsule,
        weights: _Capsule | None,
        matrices: _Capsule,
        bias: _Capsule | None,
        out: _Capsule,
        /,
    ) -> None: ...

def project_workspace_bytes(tensors: ProjectTensors, /) -> int: ...
def project(tensors: ProjectTensors, workspace: _Workspace, stream: _Stream, /) -> None: ...
