"""An op takes no Python object, so it names its buffer by a number."""

import itertools
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from evenmoe.ep._buffer import Buffer

_numbers = itertools.count()
_sources: "weakref.WeakValueDictionary[int, BufferSource]" = weakref.WeakValueDictionary()


class BufferSource(ABC):
    """A buffer, or what makes one when the op runs, which is never while it is being traced."""

    def __init__(self) -> None:
        self._handle = next(_numbers)
        _sources[self._handle] = self

    @abstractmethod
    def _buffer_for(self, x: Tensor) -> "Buffer": ...


def buffer_named(handle: int, x: Tensor) -> "Buffer":
    source = _sources.get(handle)
    if source is None:
        raise RuntimeError("experts: the buffer that this graph was traced with no longer exists")
    return source._buffer_for(x)
