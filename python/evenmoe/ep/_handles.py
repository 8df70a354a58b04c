"""An op takes no Python object, so it names its layer and buffer by a number."""

import itertools
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.fx.experimental.sym_node import DynamicInt

from evenmoe import _core
from evenmoe.comm._refusals import describe, is_settled, settled

if TYPE_CHECKING:
    from evenmoe.ep._buffer import Buffer

_GENERATION = 1_000_003  # Keeps the copies of a copy apart from its siblings.

_handles = itertools.count(2)  # The compiler takes 0 and 1 for constants.
_sources: "weakref.WeakValueDictionary[int, BufferSource]" = weakref.WeakValueDictionary()


class BufferSource(ABC):
    """A buffer, or what makes one when the op runs, which is never while it is being traced."""

    _capacity: int  # NvS, which tracing needs for the shape of the pre-activation.
    _group: Any  # A process group or a comm.Team.
    _team: _core.Team

    def __init__(self) -> None:
        handle = next(_handles)
        _sources[handle] = self
        self._handle: int = DynamicInt(handle)  # So that layers share their compiled code.

    @abstractmethod
    def _buffer_for(self, x: Tensor) -> "Buffer": ...

    @abstractmethod
    def _tell_peers(self, cause: str) -> None:
        """That this rank does not make its call. It waits for none."""

    def _identity(self, gate_up: Tensor | None) -> tuple[int, int]:
        """The numbers of the layer and its copy, which the ranks compare."""
        return _core.unnamed_layer, 0

    def _refuse(self, error: BaseException) -> None:
        """This rank gives up its call for this error. Tells the peers, unless they know."""
        (_refuse_untraced if torch.compiler.is_compiling() else _refuse)(self, error)

    def release(self) -> None:  # noqa: B027
        """A layer has moved to another device or type."""


def _refuse(source: BufferSource, error: BaseException) -> None:
    if not is_settled(error):
        with suppress(ValueError):  # Another thread is in a call, which is the one that peers meet.
            source._tell_peers(describe(settled(error)))


_refuse_untraced = _disable_dynamo(_refuse)  # Unlike the public one, it imports nothing yet.


class Layer(BufferSource):
    """One of the layers that share a buffer. The ranks compare its number in every call."""

    def __init__(self, source: BufferSource, number: int, copy: int = 0) -> None:
        super().__init__()
        self._source, self._number, self._copy = source, number, copy
        self._capacity, self._group, self._team = source._capacity, source._group, source._team
        self._copies = itertools.count(1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each layer counts its own copies, so one made on a single rank shifts no other's."""
        copy = (self._copy * _GENERATION + next(self._copies)) % 2**32
        return type(self)(self._source, self._number, copy)

    def _buffer_for(self, x: Tensor) -> "Buffer":
        return self._source._buffer_for(x)

    def _tell_peers(self, cause: str) -> None:
        self._source._tell_peers(cause)

    def _identity(self, gate_up: Tensor | None) -> tuple[int, int]:
        return self._number, self._copy

    def release(self) -> None:
        self._source.release()


def source_named(handle: int) -> BufferSource:
    source = _sources.get(handle)
    if source is None:
        raise RuntimeError("experts: the buffer that this graph was traced with no longer exists")
    return source
