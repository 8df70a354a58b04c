"""The core's link over Gloo, or any other back end for CPU tensors.

Gloo ends the process if a message is longer than its receive, and says nothing if it is shorter.
So a message's tag includes its size, and two that differ never meet. A rank that then gives up
leaves a note in the group's store, with whom it missed and what it had posted. Following the notes
leads to the rank or the sizes at fault.
"""

import json
import mmap
import secrets
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe._store_gather import wait_until

Message = tuple[bool, int, int, Any]  # Whether it is sent, the peer, the tag and a capsule.

imported: Callable[[Any], Tensor] = torch._C._from_dlpack

_FIRST_TAG = 1 << 14  # Above those that programs pick by hand. Nothing is sent with it.
_TAGS_PER_LINK = 2
_SIZED_TAGS = 2_147_467_261  # A prime; with those before it they fit an int.
_TAG_SPACING = 1_327_207_756  # Its golden section, which keeps the links' tags far apart.
_SHORTEST_WAIT = 1e-3  # A shorter one rounds to 0, which means the group's own time-out.
_LONGEST_WAIT = 365 * 24 * 3600  # As in the core. Gloo's clock overflows at 292 years.
_NOTE_WAIT = 1.0  # For a peer that has just given up, in seconds.


class _Posted(NamedTuple):
    sends: bool
    peer: int
    tag: int
    number: int  # Among those alike in the above.
    size: int


class _Note(NamedTuple):
    missed: int
    reason: str
    posted: list[_Posted]


class HostLink:
    on_gpu = False

    def __init__(self, group: Any, name: str, number: int) -> None:
        self.name = name
        self._group, self._number = group, number
        self._writer = ThreadPoolExecutor(1, "evenmoe-link")
        self._counts = Counter[tuple[bool, int, int]]()
        self._unfinished: set[_Posted] = set()

    def post(self, messages: list[Message], _stream: int) -> Callable[[float], None]:
        # Gloo's reader spins while a writer holds the connection, and on waking it preempts a
        # thread that has been computing. So one that has slept does the writing, as in PyTorch.
        try:
            started = self._writer.submit(self._start, messages)
        except RuntimeError:  # The interpreter is exiting.
            works = self._start(messages)
        else:
            works = started.result()

        def wait(timeout: float) -> None:
            deadline = time.monotonic() + min(timeout, _LONGEST_WAIT)
            for posted, work in reversed(works):
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))
                except RuntimeError as error:
                    late = time.monotonic() >= deadline - _SHORTEST_WAIT
                    reason = f"did not arrive within {timeout:g} s" if late else _gone(error)
                    raise self._give_up(posted.peer, reason) from None
                self._unfinished.remove(posted)

        return wait

    def _start(self, messages: list[Message]) -> list[tuple[_Posted, Any]]:
        """Sends go first, so that nothing arrives while they are written."""
        batch = []
        for sends, peer, tag, capsule in sorted(messages, key=lambda message: not message[0]):
            data = imported(capsule)
            self._counts[sends, peer, tag] += 1
            posted = _Posted(sends, peer, tag, self._counts[sends, peer, tag], data.nbytes)
            self._unfinished.add(posted)
            batch.append((posted, data))
        return [(posted, self._start_one(posted, data)) for posted, data in batch]

    def _start_one(self, posted: _Posted, data: Tensor) -> Any:
        tag = posted.tag and _FIRST_TAG + _TAGS_PER_LINK * self._number + posted.tag
        if tag and self.name == "gloo":
            tag = _FIRST_TAG + 1 + (tag * _TAG_SPACING + posted.size) % _SIZED_TAGS
        try:
            if not tag and not posted.sends and self.name == "gloo":
                return _OpenReceive(self._group, posted.peer, data)
            return (self._group.send if posted.sends else self._group.recv)(
                [data], posted.peer, tag
            )
        except RuntimeError as error:
            raise self._give_up(posted.peer, _gone(error)) from None

    def _give_up(self, peer: int, reason: str) -> Exception:
        rank = self._group.rank()
        own = _Note(peer, f"rank {peer} {reason}", list(self._unfinished))
        store, prefix = self._group.get_group_store(), f"evenmoe/link-{self._number}/"

        def note_of(other: int) -> _Note | None:
            key = f"{prefix}{other}"
            if not wait_until(lambda: store.check([key]), time.monotonic() + _NOTE_WAIT):
                return None
            missed, text, posted = json.loads(store.get(key))
            return _Note(missed, text, [_Posted(*entry) for entry in posted])

        with suppress(RuntimeError):  # The store may have gone with rank 0.
            store.set(f"{prefix}{rank}", json.dumps(own))
        self._hang_up()
        with suppress(RuntimeError):
            return _cause(rank, own, note_of)
        return TimeoutError(own.reason)

    def _hang_up(self) -> None:
        """So that the peers learn at once. Gloo does it when a wait times out."""
        for peer in range(self._group.size() if self.name == "gloo" else 0):
            if peer != self._group.rank():
                with suppress(RuntimeError):
                    work = self._group.recv([torch.empty(1)], peer, _FIRST_TAG)
                    work.wait(timedelta(seconds=_SHORTEST_WAIT))


class _OpenReceive:
    """With tag 0, which may come from plain PyTorch and so cannot say its size.

    It lands in a long range of untouched pages, where marks show how far it reached.
    """

    _ROOM = 1 << 34
    _MAP_NORESERVE = 0x4000
    _MARK = secrets.token_bytes(8)

    def __init__(self, group: Any, peer: int, target: Tensor) -> None:
        self._rank, self._peer, self._target = group.rank(), peer, target
        size, flags = target.nbytes, mmap.MAP_PRIVATE | self._MAP_NORESERVE
        try:
            self._pages = mmap.mmap(-1, size + self._ROOM, flags)
        except OSError:  # Address space is limited.
            self._pages = mmap.mmap(-1, 2 * size + len(self._MARK), flags)
        self._beyond = slice(size, size + len(self._MARK))
        self._last = slice(size - len(self._MARK), size) if size >= len(self._MARK) else None
        for place in filter(None, (self._last, self._beyond)):
            self._pages[place] = self._MARK
        self._landing = torch.frombuffer(self._pages, dtype=torch.uint8)
        self._work = group.recv([self._landing], peer, 0)

    def wait(self, timeout: timedelta) -> None:
        self._work.wait(timeout)
        size = self._target.nbytes
        if self._pages[self._beyond] != self._MARK:
            raise _mismatch(self._rank, size, self._peer, "more")
        if self._last and self._pages[self._last] == self._MARK:
            raise _mismatch(self._rank, size, self._peer, "fewer")
        self._target.copy_(self._landing[:size])


def _cause(rank: int, own: _Note, note_of: Callable[[int], _Note | None]) -> Exception:
    """Goes from each rank to the one that it missed, until one has left no note."""
    note, seen = own, {rank}
    while (other := note_of(note.missed)) is not None:
        sizes = {(not p.sends, p.tag, p.number): p.size for p in other.posted if p.peer == rank}
        for sends, peer, tag, number, size in sorted(note.posted):
            if peer == note.missed and sizes.get((sends, tag, number), size) != size:
                return _mismatch(rank, size, peer, sizes[sends, tag, number])
        if note.missed in seen:
            return TimeoutError(own.reason)  # They waited for each other.
        rank, note = note.missed, other
        seen.add(rank)
    return TimeoutError(note.reason + f" (as rank {rank} found)" * (note is not own))


def _mismatch(rank: int, size: int, peer: int, got: object) -> ValueError:
    return ValueError(f"expected rank {peer} to post {size} bytes like rank {rank}, got {got}")


def _gone(error: RuntimeError) -> str:
    return "has gone, or given up: " + str(error).partition("\n")[0].partition(". ")[0]
