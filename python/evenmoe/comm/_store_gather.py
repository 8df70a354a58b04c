"""An all-gather through a process group's key-value store.

The store is the same for every backend. Unlike the group's collectives, it can say which ranks are
missing, keeps to a time-out without aborting the group, and lets NCCL ranks share a GPU.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import distributed

from evenmoe import _core
from evenmoe._torch.errors import PeerTimeoutError
from evenmoe.comm._heartbeat import INTERVAL, Heartbeat
from evenmoe.comm._ordering import ExclusiveUse

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 2e-2
_CLEANUP_SHARE = 0.1  # Of the time-out. Were rank 0 to wait it out, the next round would blame it.


class StoreGather:
    """Raises TimeoutError for a missing peer, and for good: a late one could join any round.

    With a time-out of 0 it only contributes, and gives zeros.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = distributed.PrefixStore("evenmoe", store)  # type: ignore[attr-defined]
        self._rank, self._size = rank, size
        self.heartbeat = Heartbeat(store, rank)
        self._round = 0
        self._use = ExclusiveUse("the group")
        self._failure: str | None = None

    def __call__(self, own: bytes, timeout: float) -> bytes:
        if self._size == 1:
            return own
        with self._use.acquire("all_gather"):
            return self._gather_or_fail(own, timeout)

    def _gather_or_fail(self, own: bytes, timeout: float) -> bytes:
        if self._failure is None:
            try:
                return self._gather(own, timeout)
            except TimeoutError as error:
                self._failure = str(error)
            except distributed.DistError as error:
                reason = str(error).partition("\n")[0]
                self._failure = f"the group's store, usually on rank 0, has gone: {reason}"
            except BaseException as error:
                self._failure = f"rank {self._rank} broke off an earlier all-gather: {error!r}"
                raise
            finally:
                if self._failure is not None:
                    self.heartbeat.board.bootstrap_site().give_up(self._failure)
        raise TimeoutError(self._failure)

    def _gather(self, own: bytes, timeout: float) -> bytes:
        store, deadline = self._store, time.monotonic() + timeout
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], own)  # type: ignore[arg-type]
        readers, missing = f"{self._round}/readers", list(range(self._size))

        def still_missing() -> list[int]:
            missing[:] = [rank for rank in missing if not store.check([keys[rank]])]
            return missing

        if timeout == 0:
            store.add(readers, 1)
            return bytes(len(own) * self._size)
        if not self._wait(lambda: store.check(keys), still_missing, deadline) and still_missing():
            who = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
            raise TimeoutError(f"{who} did not arrive within {timeout:g} s")
        gathered = b"".join(store.multi_get(keys))
        if self._round == 1:
            self.heartbeat.fetch([0])  # Its process, while the store is still there to name it.
        if self._rank > 0:
            store.add(readers, 1)
            return gathered

        # Rank 0 leaves last and deletes the keys, since the store may end with its process.
        peers, deadline = list(range(1, self._size)), time.monotonic() + _CLEANUP_SHARE * timeout
        with suppress(TimeoutError):
            if self._wait(lambda: store.add(readers, 0) == len(peers), peers.copy, deadline, True):
                for key in (*keys, readers):
                    store.delete_key(key)
        return gathered

    def _wait(
        self,
        done: Callable[[], bool],
        missing: Callable[[], list[int]],
        deadline: float,
        moving: bool = False,
    ) -> bool:
        """Raises if one of the missing will never come."""
        stall = _core.Stall(self.heartbeat.board.bootstrap_site(), _core.interrupts())
        while not wait_until(done, min(deadline, time.monotonic() + INTERVAL)):
            if not time.monotonic() < deadline:
                return False
            ranks = list(missing())
            try:
                stall.check(ranks, moving)
            except PeerTimeoutError as error:
                if missing() == ranks:  # Or it came just before it left.
                    raise TimeoutError(str(error)) from None
        return True


def wait_until(done: Callable[[], bool], deadline: float) -> bool:
    pause = _FIRST_PAUSE
    while not done():
        if not time.monotonic() < deadline:
            return False
        time.sleep(pause)
        pause = min(1.25 * pause, _LONGEST_PAUSE)
    return True
