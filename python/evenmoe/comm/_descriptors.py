"""Descriptions of communication. A device's id is its rank in the ``Communicator``."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from evenmoe import _core
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.library import check_type, error_message


def integers(operation: str, name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(error_message(operation, name, "be a sequence of ints", values)) from None
    if any(value.bit_length() > 63 for value in result):
        raise ValueError(error_message(operation, name, "fit in 64 bits", values))
    return result


@dataclass(frozen=True, repr=False)
class DeviceMesh:
    """Distinct ranks, arranged row-major on a grid. It helps to pick teams for collectives.

    Args:
        ranks: Ranks of a ``Communicator``.
        shape: The grid's. By default it has one axis.
    """

    ranks: Sequence[int]
    shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        for name in ("ranks", "shape"):
            object.__setattr__(self, name, integers("DeviceMesh", name, getattr(self, name)))
        object.__setattr__(self, "shape", tuple(self._native().shape))

    def coordinates(self, rank: int) -> tuple[int, ...]:
        """The rank's index along each axis."""
        check_types("DeviceMesh", int, rank=rank)
        return tuple(self._native().coordinates(rank))

    def team(self, rank: int, axis: int = 0) -> tuple[int, ...]:
        """The ranks whose coordinates differ from this one's along ``axis`` alone, and itself."""
        check_types("DeviceMesh", int, rank=rank, axis=axis)
        return tuple(self._native().team(rank, axis))

    def __contains__(self, rank: object) -> bool:
        return rank in self.ranks

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.DeviceMesh:
        return _core.DeviceMesh(self.ranks, self.shape)


@dataclass(frozen=True, repr=False)
class Collective:
    """A collective among some ranks. Making it fails unless the arguments suit the type.

    - "broadcast" (root): the root's input goes to all.
    - "gather" (root): member i's input goes to the root's slice i. "allgather": on every member.
    - "scatter" (root): the root's slice i goes to member i.
    - "reduce" (root, op): the elementwise reduction goes to the root. "allreduce" (op): to all.
    - "reduce_scatter" (op, scattered_axis): slice i of the reduction goes to member i.
    - "send_recv" (root): from the root to the other member, or to itself in a team of one.

    Slices follow the team's order and lie along axis 0, concatenated or stacked. Terms are reduced
    in the team's order, floats in fp32 with one rounding and integers in 64 bits, so every member,
    run and backend gets the same bits.

    Args:
        type: One of the above, which takes exactly the arguments in its brackets.
        team: Any ordered list of distinct ranks. It needs no set-up.
        root: One of those ranks.
        op: "sum", "avg", "product", "min" or "max" for float32, float16, bfloat16, int32, int64 and
            uint8; "and", "or" or "xor" for those integers. An integer average is truncated, and min
            and max keep a NaN. Collectives without an op also move fp8.
        scattered_axis: The axis along which "reduce_scatter" slices its input.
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
        check_optional("Collective", str, op=self.op)
        check_optional("Collective", int, root=self.root, scattered_axis=self.scattered_axis)
        self._native()

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.Collective:
        options = self.root, self.op, self.scattered_axis, self.root_outside
        return _core.Collective(self.type, self.team, *options)


@dataclass(frozen=True, repr=False)
class PointToPoint:
    """One side of a transfer between two ranks, with tag 0.

    Args:
        type: "send" or "recv".
        peer: The other rank. It is checked when the transfer is posted.
    """

    type: str
    peer: int

    def __post_init__(self) -> None:
        check_type("PointToPoint", "type", self.type, str)
        check_types("PointToPoint", int, peer=self.peer)
        self._native()

    def __repr__(self) -> str:
        return repr(self._native())

    def _native(self) -> _core.PointToPoint:
        return _core.PointToPoint(self.type, self.peer)
