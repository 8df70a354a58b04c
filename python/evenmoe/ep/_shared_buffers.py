"""The buffers that MoE layers of one group and shape share."""

import threading
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe.comm._errors import mark_reported
from evenmoe.comm._ordering import ExclusiveUse
from evenmoe.comm._teams import gather_flags, refuse_gather, team_of, timeout_of
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._endpoint import BufferSource, Layer

_Placement = tuple[torch.device, torch.dtype]
_PADDING = 128
_TOO_MANY_PICKS = 1 << 40  # Far past the limit, and still within the core's integers.


class Settings(NamedTuple):
    max_tokens: int
    hidden: int
    top_k: int
    experts: int
    balance: str
    timeout: float | None  # None is the group's own.
    copy_cost: int | None = None
    transport: str = "auto"
    max_replicas: int | None = None

    def capacity(self, ranks: int) -> int:
        """That of a buffer not yet made."""
        picks = min(self.max_tokens * self.top_k, _TOO_MANY_PICKS)
        own, balanced = self.experts // ranks, self.balance != "off"
        return _core.rows_on_rank(picks, own, _PADDING, ranks, balanced, self.max_replicas or own)


class SharedBuffers(BufferSource):
    """Makes a buffer when a layer first runs on some device and type, and goes with the last layer.

    Ranks collect garbage at different times, so a new layer may find an old layer's buffer on one
    rank and not on another. So they all-gather whether they have one before it is used.
    """

    def __init__(self, group: Any, settings: Settings) -> None:
        super().__init__()
        self._group, self._settings = group, settings
        self._team = team_of(group, "MoE")
        self._capacity = settings.capacity(self._team.size)
        self._use = ExclusiveUse("the buffer")
        self._buffers: dict[_Placement, Buffer] = {}
        self._agreed: set[_Placement] = set()
        self._latest: _Placement | None = None
        self._captured: set[Buffer] = set()  # Graphs hold addresses, but no references.

    def release(self) -> None:
        """A layer has moved. Any that has not will make its buffer anew."""
        self._buffers = {key: b for key, b in self._buffers.items() if b in self._captured}
        self._agreed.clear()

    def _buffer_for(self, x: Tensor) -> Buffer:
        placement = x.device, x.dtype
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        if placement not in self._agreed:
            if capturing:
                raise RuntimeError(
                    "MoE: the ranks cannot set up their buffer during graph capture;"
                    " run the layer once before"
                )
            try:
                self._agree_on(placement)
            except BaseException as error:
                mark_reported(error)  # Set-up fails on all ranks alike.
                raise
        self._latest = placement
        buffer = self._buffers[placement]
        if capturing:
            self._captured.add(buffer)
        return buffer

    def _tell_peers(self, cause: str) -> None:
        """They wait where the last call was, or else in that all-gather."""
        if self._latest in self._agreed:
            self._buffers[self._latest]._tell_peers(cause)
        elif not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            with self._use.acquire("MoE"):
                refuse_gather(self._team, f"refused the call: {cause}")

    def _agree_on(self, placement: _Placement) -> None:
        with self._use.acquire("MoE"):
            held = placement in self._buffers
            timeout = timeout_of(self._group, self._settings.timeout, placement[0])
            if not all(gather_flags("MoE", self._team, held, timeout)):
                self._buffers[placement] = self._make(*placement)
            self._agreed.add(placement)

    def _make(self, device: torch.device, dtype: torch.dtype) -> Buffer:
        settings = self._settings
        return Buffer(
            *(settings.max_tokens, settings.hidden, settings.top_k, settings.experts),
            self._team.size,
            token_padding=_PADDING,
            group=self._group,
            device=device,
            dtype=dtype,
            balance=settings.balance,
            transport=settings.transport,
            timeout=settings.timeout,
            copy_cost=settings.copy_cost,
            max_replicas=settings.max_replicas,
        )


_lock = threading.Lock()
_shared: "weakref.WeakValueDictionary[tuple[_core.Team, Settings], SharedBuffers]" = (
    weakref.WeakValueDictionary()
)
# It outlasts the buffers, which ranks collect at different times.
_made = weakref.WeakKeyDictionary[object, Counter[Settings]]()


def shared_buffers(group: Any, settings: Settings) -> Layer:
    """For one more layer. Those of a group and shape are numbered in the order made."""
    fresh = SharedBuffers(group, settings)
    shape = settings._replace(timeout=None)  # Ranks may differ in it.
    with _lock:
        buffers = _shared.setdefault((fresh._team, settings), fresh)
        made = _made.setdefault(group, Counter())
        number, made[shape] = made[shape], made[shape] + 1
    buffers._agreed.clear()
    return Layer(buffers, number)
