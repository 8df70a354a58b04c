"""The C++ core. Arguments are positional; python/binding mirrors include/evenmoe."""

from collections.abc import Callable
from typing import Any, TypeAlias

_Capsule: TypeAlias = Any  # A DLPack capsule, whose tensor the caller keeps alive.
_Workspace: TypeAlias = tuple[int, int]  # Address and bytes.
_Stream: TypeAlias = tuple[int, int]  # CUDA handle and CPU threads.

version: str
cuda_version: str
default_timeout: float
max_ranks: int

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
def route_backward(
    logits: _Capsule,
    ids: _Capsule,
    grad_weights: _Capsule,
    grad_logits: _Capsule,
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
    def set_pre_activation(self, pre_activation: _Capsule, /) -> None: ...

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

class ExpertsGradients:
    def __init__(
        self,
        out: _Capsule,
        x: _Capsule | None,
        weights: _Capsule | None,
        gate_up: _Capsule | None,
        down: _Capsule | None,
        gate_up_bias: _Capsule | None,
        down_bias: _Capsule | None,
        /,
    ) -> None: ...

def plan_experts_backward(
    tensors: ExpertsTensors,
    gradients: ExpertsGradients,
    options: ExpertsOptions,
    accumulate: bool,
    /,
) -> ExpertsPlan: ...
def experts_backward(
    tensors: ExpertsTensors,
    gradients: ExpertsGradients,
    options: ExpertsOptions,
    accumulate: bool,
    workspace: _Workspace,
    stream: _Stream,
    /,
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

class Team:
    rank: int
    size: int
    def all_gather(self, own: bytes, timeout: float, /) -> bytes: ...
    def leave(self) -> None: ...

def make_thread_team(ranks: int, /) -> list[Team]: ...
def make_callback_team(
    rank: int, size: int, gather: Callable[[bytes, float], bytes], /
) -> Team: ...
def partition_gpu(index: int, parts: int, /) -> list[int]: ...
def granularity(type: str, index: int, /) -> int: ...
def multicast_granularity(type: str, index: int, ranks: int, /) -> int: ...
def symmetric_memory(
    team: Team,
    type: str,
    index: int,
    chunk_bytes: int,
    owner: int | None,
    local_bytes: int,
    multicast: bool,
    timeout: float,
    /,
) -> tuple[_Capsule, _Capsule | None]: ...

class BufferOptions:
    def __init__(
        self,
        max_tokens: int,
        hidden: int,
        top_k: int,
        experts: int,
        slots: int | None,
        token_padding: int,
        dtype: str,
        device_type: str,
        device_index: int,
        balance: str,
        transport: str,
        copy_cost: int | None,
        timeout: float,
        processors: int | None,
        overlap_launches: bool,
        /,
    ) -> None: ...

class Plan:
    def __init__(self, tokens: int, tensors: list[_Capsule], /) -> None: ...

class Buffer:
    slots: int
    capacity: int
    memory_bytes: int
    def __init__(self, team: Team, options: BufferOptions, /) -> None: ...
    def destroy(self) -> None: ...
    def dispatch_rows(self) -> _Capsule: ...
    def combine_rows(self) -> _Capsule: ...
    def row_scales(self) -> _Capsule: ...
    def row_weights(self) -> _Capsule: ...
    def barrier(self, stream: _Stream, /) -> None: ...
    def synchronize(self, stream: _Stream, /) -> None: ...
    def plan(self, ids: _Capsule, plan: Plan, stream: _Stream, /) -> None: ...
    def dispatch(
        self,
        plan: Plan,
        x: _Capsule,
        scales: _Capsule | None,
        weights: _Capsule | None,
        rows_out: _Capsule | None,
        scales_out: _Capsule | None,
        weights_out: _Capsule | None,
        inter_rank_sync: bool,
        stream: _Stream,
        /,
    ) -> None: ...
    def combine(
        self,
        plan: Plan,
        rows: _Capsule,
        weights: _Capsule | None,
        out: _Capsule,
        weights_out: _Capsule | None,
        inter_rank_sync: bool,
        apply_weights: bool,
        stream: _Stream,
        /,
    ) -> None: ...
    def prefetch(self, table: _Capsule, tensors: list[_Capsule], stream: _Stream, /) -> None: ...
    def reduce_gradients(
        self, table: _Capsule, experts: list[_Capsule], slots: list[_Capsule], stream: _Stream, /
    ) -> None: ...
    def reserve(self, parameters: list[_Capsule], gradients: bool, stream: _Stream, /) -> None: ...
    def replicas(self, parameters: list[_Capsule], /) -> list[_Capsule]: ...
    def push_replicas(
        self, table: _Capsule, parameters: list[_Capsule], stream: _Stream, /
    ) -> None: ...
    def replica_gradients(self, parameters: list[_Capsule], /) -> list[_Capsule]: ...
    def reduce_replica_gradients(
        self, table: _Capsule, gradients: list[_Capsule], stream: _Stream, /
    ) -> None: ...
    def plan_experts(self, tensors: ExpertsTensors, options: ExpertsOptions, /) -> ExpertsPlan: ...
    def experts(
        self,
        tensors: ExpertsTensors,
        options: ExpertsOptions,
        trained: bool,
        workspace: _Workspace,
        stream: _Stream,
        /,
    ) -> None: ...
    def plan_experts_backward(
        self,
        tensors: ExpertsTensors,
        gradients: ExpertsGradients,
        options: ExpertsOptions,
        accumulate: bool,
        /,
    ) -> ExpertsPlan: ...
    def experts_backward(
        self,
        tensors: ExpertsTensors,
        gradients: ExpertsGradients,
        options: ExpertsOptions,
        accumulate: bool,
        workspace: _Workspace,
        stream: _Stream,
        /,
    ) -> None: ...

def on_every_rank(team: Team, own: bool, timeout: float, /) -> bool: ...
