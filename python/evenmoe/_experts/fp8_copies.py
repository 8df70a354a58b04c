"""fp8 training's copies of its master weights, which are quantised again only when they change.

No version counter sees a write through ``.data``, an optimizer's flat buffer or FSDP's gather. So
each forward pass reads the weights, and compares each block's fingerprint with that of its copy.

Copies are kept only where that saves work and cannot surprise:

- From a storage's second forward pass on. Weights that are cast or joined for each call have none.
- While the storage has memory. FSDP frees that of the gathered weights between their uses.
- For calls on the default stream, which orders them. No graph is captured or warmed up there.
"""

import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from evenmoe import _core
from evenmoe._quant.formats import new_parts, standard_operand
from evenmoe._torch.library import stream_of

FORMAT = "fp8_block"


class Copy(NamedTuple):
    """Blocks are square, so both passes get the same values, each contiguous along its own sum."""

    data: Tensor  # [E, N, K]
    scales: Tensor

    def transposed(self) -> "Copy":
        return Copy(self.data.mT, self.scales.mT)


class _Copies:
    def __init__(self, masters: Tensor, trained: bool) -> None:
        def new(like: Tensor) -> Copy:
            return Copy(*new_parts(like, like.shape, FORMAT))

        self.forward = new(masters)
        self.backward = new(masters.mT).transposed() if trained else None
        self._fingerprints = torch.zeros_like(self.forward.scales, dtype=torch.int64)
        self._reader: Any = None

    def refresh(self, masters: Tensor, saved: Tensor | None = None) -> None:
        """``saved`` is what a forward pass leaves for its backward pass, and so names it."""
        self._reader = None if saved is None else weakref.ref(saved.untyped_storage())
        first, second = standard_operand(FORMAT, *self.forward), None
        if self.backward is not None:
            second = standard_operand(FORMAT, *self.backward.transposed())
        _core.refresh_copies(masters, first, second, self._fingerprints, stream_of(masters))

    def were_last_read_for(self, saved: Tensor) -> bool:
        return self._reader is not None and self._reader() is saved.untyped_storage()


class _View(NamedTuple):
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_View":
        return cls(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)


_lock = threading.Lock()
_kept = WeakIdKeyDictionary()  # By storage and _View: _Copies, or None after a first pass.


def for_forward(masters: Tensor, saved: Tensor | None) -> Copy | None:
    """None if there is none to keep. ``saved`` is None if no backward pass follows."""
    if not _may_keep(masters):
        return None
    storage, view = masters.untyped_storage(), _View.of(masters)
    with _lock:
        views = _kept.setdefault(storage, {})
        if view not in views:
            _make_room(storage, masters.nbytes)
            views[view] = None
            return None
        copies: _Copies | None = views[view]
        if copies is None or (saved is not None and copies.backward is None):
            copies = views[view] = _Copies(masters, trained=saved is not None)
    copies.refresh(masters, saved)
    return copies.forward


def for_backward(masters: Tensor, saved: Tensor) -> Copy | None:
    """It needs no check if no other pass has come since its own forward pass."""
    if not _may_keep(masters):
        return None
    with _lock:
        copies: _Copies | None = _kept.get(masters.untyped_storage(), {}).get(_View.of(masters))
    if copies is None or copies.backward is None:
        return None
    if not copies.were_last_read_for(saved):
        copies.refresh(masters)
    return copies.backward


def _may_keep(masters: Tensor) -> bool:
    return masters.numel() > 0 and stream_of(masters)[0] == 0


def _make_room(storage: torch.UntypedStorage, needed: int) -> None:
    """Drops the copies of freed weights, and this storage's if its views come to overlap."""
    for other, views in list(_kept.items()):
        size = sum(view.shape.numel() * view.dtype.itemsize for view in views)
        if size + (needed if other is storage else 0) > other.nbytes():
            views.clear()
