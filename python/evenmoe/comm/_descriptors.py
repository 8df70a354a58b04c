"""Descriptions of communication. A device's id is its rank in the ``Communicator``."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from evenmoe import _core
from evenmoe._torch.library import check_type, error_message


def integers(operation: str, name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(error_message(operation, name, "be a sequence of ints", values)) from None
    if any(value.bit_length() > 63 for value in result):
        raise ValueError(error_message(operation, name, "fit in 64 bits", values))
    return result


def _integer(operation: str, name: str, value: int) -> int:
    check_type(operation, name, value, int)
    return integers(operation, name, [value])[0]


@dataclass(frozen=True, repr=False)
class DeviceMesh:
    """Distinct ranks, arranged row-major on a grid. Without a shape it has one axis."""

    ranks: Sequence[int]
    shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("ranks", "shape"):
            object.__setattr__(self, name, integers("DeviceMesh", name, getattr(self, name)))
        object.__setattr__(self, "shape", tuple(self._native().shape))

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(self._native().coordinates(_integer("DeviceMesh", "rank", rank)))

    def team(self, rank: int, axis: int = 0) -> tuple[int, ...]:
        """The ranks whose coordinates differ from this one's along ``axis`` alone, and itself."""
        place = _integer("DeviceMesh", "rank", rank), _integer("DeviceMesh", "axis", axis)
        return tuple(self._native().team(*place))

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.DeviceMesh:
        return _core.DeviceMesh(self.ranks, self.shape)


@dataclass(frozen=True, repr=False)
class Collective:
    """A collective among some ranks. Making it fails unless the arguments suit the type.

    Args:
        type: "broadcast", "gather", "allgather", "scatter", "reduce", "allreduce",
            "reduce_scatter" or "send_recv".
        team: Distinct ranks. Slices and terms follow their order.
        root: One of those. Exactly for broadcast, gather, scatter, reduce and send_recv.
        op: "sum", "avg", "product", "min", "max", "and", "or" or "xor". Exactly for reductions.
        scattered_axis: Exactly for reduce_scatter. Other slices lie along axis 0.
        root_outside: The root holds none of the data: it has no slice in a gather or scatter, no
            term in a reduce and no output in a broadcast.
    """

    type: str
    team: Sequence[int]
    _: KW_ONLY
    root: int | None = None
    op: str | None = None
    scattered_axis: int | None = None
    root_outside: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "team", integers("Collective", "team", self.team))
        check_type("Collective", "type", self.type, str)
        check_type("Collective", "root_outside", self.root_outside, bool)
        if self.op is not None:
            check_type("Collective", "op", self.op, str)
        for name in ("root", "scattered_axis"):
            if getattr(self, name) is not None:
                _integer("Collective", name, getattr(self, name))
        self._native()

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.Collective:
        options = self.root, self.op, self.scattered_axis, self.root_outside
        return _core.Collective(self.type, self.team, *options)


@dataclass(frozen=True, repr=False)
class PointToPoint:
    """A "send" to, or a "recv" from, a peer, with tag 0. The peer is checked when it is posted."""

    type: str
    peer: int

    def __post_init__(self) -> None:
        check_type("PointToPoint", "type", self.type, str)
        _integer("PointToPoint", "peer", self.peer)
        self._native()

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.PointToPoint:
        return _core.PointToPoint(self.type, self.peer)
