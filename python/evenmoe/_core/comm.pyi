from collections.abc import Callable

from evenmoe._core.handles import Capsule

default_timeout: float
max_ranks: int

class Team:
    rank: int
    size: int
    def all_gather(self, own: bytes, timeout: float, /) -> bytes: ...
    def leave(self) -> None: ...

def make_thread_team(ranks: int, /) -> list[Team]: ...
def make_callback_team(
    rank: int,
    size: int,
    gather: Callable[[bytes, float], bytes],
    connect: Callable[[str, int], object],
    /,
) -> Team: ...
def partition_gpu(index: int, parts: int, /) -> list[int]: ...
def granularity(type: str, index: int, /) -> int: ...
def multicast_granularity(type: str, index: int, ranks: int, /) -> int: ...
def symmetric_memory(
    team: Team,
    type: str,
    index: int,
    chunk_bytes: int,
    owner: int | None,
    local_bytes: int,
    multicast: bool,
    timeout: float,
    /,
) -> tuple[Capsule, Capsule | None]: ...
