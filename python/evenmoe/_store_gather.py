"""An all-gather through a process group's key-value store.

The store is the same for every backend. Unlike the group's collectives, it can say which ranks are
missing, keeps to a time-out without aborting the group, and lets NCCL ranks share a GPU.
"""

import time
from collections.abc import Callable
from typing import Any

from torch import distributed

from evenmoe._turns import Turns

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 2e-2
_TIDYING_SHARE = 0.1  # Of the time-out. Were rank 0 to wait it out, the next round would blame it.


class StoreGather:
    """Raises TimeoutError for a missing peer, and for good: a late one could join any round."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store = distributed.PrefixStore("evenmoe", store)  # type: ignore[attr-defined]
        self._rank, self._size = rank, size
        self._round = 0
        self._turns = Turns("the group")
        self._failure: str | None = None

    def __call__(self, own: bytes, timeout: float) -> bytes:
        if self._size == 1:
            return own
        with self._turns.take("all_gather"):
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
            except BaseException:
                self._failure = f"rank {self._rank} broke off an earlier meeting"
                raise
        raise TimeoutError(self._failure)

    def _gather(self, own: bytes, timeout: float) -> bytes:
        store, deadline = self._store, time.monotonic() + timeout
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self._size)]
        store.set(keys[self._rank], own)  # type: ignore[arg-type]
        if not wait_until(lambda: store.check(keys), deadline):
            missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            if missing:
                who = f"rank{'s' * (len(missing) > 1)} {', '.join(missing)}"
                raise TimeoutError(f"{who} did not arrive within {timeout:g} s")
        gathered = b"".join(store.multi_get(keys))

        # Rank 0 leaves last and tidies up, since the store may end with its process.
        readers, deadline = f"{self._round}/readers", time.monotonic() + _TIDYING_SHARE * timeout
        if self._rank > 0:
            store.add(readers, 1)
        elif wait_until(lambda: store.add(readers, 0) == self._size - 1, deadline):
            for key in (*keys, readers):
                store.delete_key(key)
        return gathered


def wait_until(done: Callable[[], bool], deadline: float) -> bool:
    pause = _FIRST_PAUSE
    while not done():
        if not time.monotonic() < deadline:
            return False
        time.sleep(pause)
        pause = min(1.25 * pause, _LONGEST_PAUSE)
    return True
