"""An op takes no Python object, so it names its buffer by a number."""

import itertools
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from evenmoe.ep._buffer import Buffer

_numbers = itertools.count()
_sources: "weakref.WeakValueDictionary[int, BufferSource]" = weakref.WeakValueDictionary()


class BufferSource(ABC):
    """A buffer, or what makes one when the op runs, which is never while it is being traced."""

    _capacity: int  # NvS, which tracing needs for the shape of the pre-activation.
    _group: Any  # A process group or a comm.Team.

    def __init__(self) -> None:
        self._handle = next(_numbers)
        _sources[self._handle] = self

    @abstractmethod
    def _buffer_for(self, x: Tensor) -> "Buffer": ...


def source_named(handle: int) -> BufferSource:
    source = _sources.get(handle)
    if source is None:
        raise RuntimeError("experts: the buffer that this graph was traced with no longer exists")
    return source


def buffer_named(handle: int, x: Tensor) -> "Buffer":
    return source_named(handle)._buffer_for(x)
