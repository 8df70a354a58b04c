from collections.abc import Sequence

from evenmoe._core.comm import Team
from evenmoe._core.handles import Capsule, Stream, Workspace

class DeviceMesh:
    shape: list[int]
    def __init__(self, ranks: Sequence[int], shape: Sequence[int], /) -> None: ...
    def coordinates(self, rank: int, /) -> list[int]: ...
    def team(self, rank: int, axis: int, /) -> list[int]: ...

class Collective:
    def __init__(
        self,
        type: str,
        team: Sequence[int],
        root: int | None,
        op: str | None,
        scattered_axis: int | None,
        root_outside: bool,
        /,
    ) -> None: ...

class PointToPoint:
    def __init__(self, type: str, peer: int, /) -> None: ...

class Work:
    def __bool__(self) -> bool: ...
    def wait(self) -> None: ...

class Communicator:
    name: str
    stream_ordered: bool
    def __init__(self, team: Team, type: str, index: int, timeout: float, /) -> None: ...
    def workspace_bytes(
        self, collective: Collective, input: Capsule | None, output: Capsule | None, /
    ) -> int: ...
    def post(
        self,
        collective: Collective,
        input: Capsule | None,
        output: Capsule | None,
        workspace: Workspace,
        stream: Stream,
        /,
    ) -> Work: ...
    def transfer(self, transfer: PointToPoint, tensor: Capsule, stream: Stream, /) -> Work: ...
    def all_to_all(
        self,
        team: Sequence[int],
        input: Capsule,
        input_rows: Sequence[int],
        output: Capsule,
        output_rows: Sequence[int],
        stream: Stream,
        /,
    ) -> Work: ...
    def barrier(self, stream: Stream, /) -> Work: ...
    def start_coalescing(self) -> None: ...
    def cancel_coalescing(self) -> None: ...
    def end_coalescing(self, stream: Stream, /) -> Work: ...
