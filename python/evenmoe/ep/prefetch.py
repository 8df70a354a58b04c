"""For programs that shape their tensors as MoonEP needs them. Buffer itself takes any size."""

import torch as _torch

from evenmoe._torch import library as _library

__all__ = ["prefetch_retile_nbytes", "retile_for_prefetch"]

_ROWS = 128
_TILE_BYTES = 16384


def prefetch_retile_nbytes(per_expert_nbytes: int) -> int:
    """The least multiple of 16,384 that is no smaller."""
    _library.check_type("prefetch_retile_nbytes", "per_expert_nbytes", per_expert_nbytes, int)
    if per_expert_nbytes < 0:
        raise ValueError(
            _library.error_message(
                "prefetch_retile_nbytes", "per_expert_nbytes", "be at least 0", per_expert_nbytes
            )
        )
    return per_expert_nbytes + -per_expert_nbytes % _TILE_BYTES


def retile_for_prefetch(t: _torch.Tensor) -> _torch.Tensor:
    """The memory of n contiguous experts, each a multiple of 16,384 bytes, as uint8 [n, 128, X]."""
    _library.check_type("retile_for_prefetch", "t", t, _torch.Tensor)
    if t.dim() == 0 or not t.is_contiguous():
        got = f"shape {list(t.shape)} and strides {list(t.stride())}"
        raise ValueError(
            _library.error_message("retile_for_prefetch", "t", "be a contiguous [n, ...]", got)
        )
    size = t.shape[1:].numel() * t.itemsize
    if size % _TILE_BYTES:
        rule = f"have a multiple of {_TILE_BYTES} bytes an expert"
        raise ValueError(_library.error_message("retile_for_prefetch", "t", rule, size))
    return t.view(-1).view(_torch.uint8).view(len(t), _ROWS, size // _ROWS)
