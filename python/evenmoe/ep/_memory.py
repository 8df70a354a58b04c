"""Tensors that every rank of a group can address. See ``ep.buffer``."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from evenmoe import _core
from evenmoe._torch.library import check_type, error_message
from evenmoe.comm._teams import checked_together, resolve_device, team_of, timeout_of

_Device: TypeAlias = torch.device | str | int | None
_MAX_BYTES = 1 << 48  # Bytes, as in the core.


def get_vmm_granularity(*, device: _Device = None) -> int:
    """The bytes of which every chunk must be a multiple."""
    return _core.granularity(resolve_device("get_vmm_granularity", device))


def get_multicast_granularity(num_devices: int, *, device: _Device = None) -> int:
    """The granularity of chunks with a multicast view. Raises RuntimeError if there is none."""
    name = "get_multicast_granularity"
    _check_range(name, "num_devices", num_devices, 1, _core.max_ranks)
    return _core.multicast_granularity(resolve_device(name, device), num_devices)


def pad_to_granularity(nbytes: int, *, device: _Device = None) -> int:
    """The least valid size of a chunk, in bytes, that is no smaller."""
    name = "pad_to_granularity"
    _check_range(name, "nbytes", nbytes, 0, _MAX_BYTES)
    return nbytes + -nbytes % _core.granularity(resolve_device(name, device))


def pad_dim0_for_alignment(
    chunk_shape: Sequence[int], dtype: torch.dtype, *, device: _Device = None
) -> int:
    """The least first size, not below the given one, that makes this shape a valid chunk."""
    name = "pad_dim0_for_alignment"
    row_bytes = _bytes(name, "chunk_shape", chunk_shape, dtype) // chunk_shape[0]
    return _aligned_rows(chunk_shape[0], row_bytes, _core.granularity(resolve_device(name, device)))


def create_nvl_dist_tensor(
    chunk_shape: Sequence[int],
    dtype: torch.dtype,
    local_rank: int,
    world_size: int,
    group: object = None,
    *,
    device: _Device = None,
) -> Tensor:
    """A ``[world_size * chunk_shape[0], ...]`` tensor, of which rank i stores chunk i."""
    request = _Request("create_nvl_dist_tensor", group, device)
    with checked_together(request.name, group):
        chunk = request.chunk(chunk_shape, dtype, local_rank, world_size)
    whole, _ = request.allocate(chunk)
    return _shaped(whole, dtype, chunk_shape[1:])


def create_nvl_dist_multicast_tensor(
    chunk_shape: Sequence[int],
    dtype: torch.dtype,
    local_rank: int,
    world_size: int,
    group: object = None,
    *,
    device: _Device = None,
) -> tuple[Tensor, Tensor]:
    """``create_nvl_dist_tensor``, and a view of one chunk whose multimem stores reach all ranks.

    Any other access to the view is undefined, so pass it to your own kernels and to no PyTorch op.
    It stops reaching a rank that has dropped both tensors.
    """
    request = _Request("create_nvl_dist_multicast_tensor", group, device)
    with checked_together(request.name, group):
        chunk = request.chunk(chunk_shape, dtype, local_rank, world_size)
    whole, view = request.allocate(chunk, multicast=True)
    return _shaped(whole, dtype, chunk_shape[1:]), _shaped(view, dtype, chunk_shape[1:])


def create_nvl_single_owner_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    owner_rank: int,
    local_rank: int,
    group: object = None,
    *,
    device: _Device = None,
) -> Tensor:
    """A tensor that ``owner_rank`` stores and all ranks address."""
    request = _Request("create_nvl_single_owner_tensor", group, device)
    size = request.team.size
    with checked_together(request.name, group):
        _check_range(request.name, "owner_rank", owner_rank, 0, size - 1)
        chunk = request.chunk(shape, dtype, local_rank, size, "shape")
    whole, _ = request.allocate(chunk, owner=owner_rank)
    return _shaped(whole, dtype, shape[1:])


def create_expert_range(
    expert_shape: Sequence[int],
    dtype: torch.dtype,
    num_experts: int,
    slots: int | None = None,
    *,
    group: object = None,
    device: _Device = None,
) -> Tensor:
    """A zeroed ``[num_experts + slots, *expert_shape]`` tensor for ``Buffer.prefetch``.

    Collective. Each rank stores its own experts, and addresses everyone's.

    Args:
        expert_shape: Of one expert. A rank's experts must fill whole granules; see
            ``buffer.get_vmm_granularity``.
        dtype: Any.
        num_experts: Over all ranks.
        slots: Private to each rank. By default as many as it has experts.
        group: A process group, a ``comm.Team``, or None for the default process group.
        device: By default the current GPU, or the CPU if there is none.
    """
    request = _Request("create_expert_range", group, device)
    name, ranks = request.name, request.team.size
    with checked_together(name, group):
        each = _bytes(name, "expert_shape", expert_shape, dtype)
        _check_range(name, "num_experts", num_experts, 1, _MAX_BYTES // each)
        if num_experts % ranks:
            rule = f"be a multiple of the group's size, {ranks}"
            raise ValueError(error_message(name, "num_experts", rule, num_experts))
        if slots is not None:
            _check_range(name, "slots", slots, 0, _MAX_BYTES // each)
        own, unit = num_experts // ranks, _core.granularity(request.device)
        if own * each % unit:
            rule = f"take a multiple of {unit} bytes"
            got = (
                f"{own} of {each} bytes each; pad an expert to a multiple of"
                f" {unit // math.gcd(unit, own)} bytes, or use Buffer.reserve()"
            )
            raise ValueError(error_message(name, "a rank's experts", rule, got))
    spare = own if slots is None else slots
    local = pad_to_granularity(spare * each, device=request.device)
    whole, _ = request.allocate(own * each, local=local)
    return _shaped(whole[: (num_experts + spare) * each], dtype, expert_shape)


class _Request:
    """One collective call."""

    def __init__(self, name: str, group: object, device: _Device) -> None:
        self.name = name
        self.team = team_of(group, name)
        self._group, self._device = group, device

    @property
    def device(self) -> torch.device:
        return resolve_device(self.name, self._device)

    def chunk(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        rank: int,
        size: int,
        argument: str = "chunk_shape",
    ) -> int:
        """Checks a chunk, and returns its bytes."""
        if rank != self.team.rank:
            rule = f"be the caller's rank in the group, {self.team.rank}"
            raise ValueError(error_message(self.name, "local_rank", rule, rank))
        if size != self.team.size:
            rule = f"be the group's size, {self.team.size}"
            raise ValueError(error_message(self.name, "world_size", rule, size))
        nbytes, unit = _bytes(self.name, argument, shape, dtype), _core.granularity(self.device)
        if nbytes % unit:
            rows = _aligned_rows(shape[0], nbytes // shape[0], unit)
            got = f"{list(shape)} with {nbytes}; pad_dim0_for_alignment() gives {rows} rows"
            raise ValueError(
                error_message(self.name, argument, f"take a multiple of {unit} bytes", got)
            )
        return nbytes

    def allocate(
        self, chunk: int, *, owner: int | None = None, local: int = 0, multicast: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The range and its multicast view, or else the range twice, as bytes."""
        device = self.device
        timeout = timeout_of(self._group, None, device)
        whole, view = _core.symmetric_memory(
            self.team, device, chunk, owner, local, multicast, timeout
        )
        tensor = from_dlpack(whole)
        return tensor, tensor if view is None else from_dlpack(view)


def _aligned_rows(rows: int, row_bytes: int, unit: int) -> int:
    return rows + -rows % (unit // math.gcd(unit, row_bytes))


def _shaped(data: Tensor, dtype: torch.dtype, inner: Sequence[int]) -> Tensor:
    return data.view(dtype).view(-1, *inner)


def _bytes(operation: str, argument: str, shape: Sequence[int], dtype: torch.dtype) -> int:
    check_type(operation, "dtype", dtype, torch.dtype)
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) for size in shape):
        raise TypeError(
            error_message(operation, argument, "be a sequence of integers", repr(shape))
        )
    if not shape or min(shape) < 1:
        raise ValueError(error_message(operation, argument, "have positive sizes", list(shape)))
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > _MAX_BYTES:
        raise ValueError(
            error_message(operation, argument, f"take at most {_MAX_BYTES} bytes", nbytes)
        )
    return nbytes


def _check_range(operation: str, argument: str, value: int, low: int, high: int) -> None:
    check_type(operation, argument, value, int)
    if not low <= value <= high:
        raise ValueError(error_message(operation, argument, f"be from {low} to {high}", value))
