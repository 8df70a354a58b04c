"""The core's link over Gloo, or any other back end for CPU tensors.

Gloo ends the process if a message is longer than its receive, and says nothing if it is shorter.
So a message's tag includes its size, and two that differ never match. A rank that then gives up
leaves a report in the group's store, with whom it missed and what it had posted. Following the
reports leads to the rank or the sizes at fault. Nothing but closing the connections ends a wait in
Gloo, so the team's heartbeat thread does that for one that has stalled and can never end.
"""

import json
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evenmoe import _core
from evenmoe._torch.errors import PeerTimeoutError
from evenmoe.comm._heartbeat import Heartbeat
from evenmoe.comm._open_transfers import OpenTransfers, mismatch
from evenmoe.comm._store_gather import wait_until

Message = tuple[bool, int, int, Any]  # Whether it is sent, the peer, the tag and a capsule.

from_capsule: Callable[[Any], Tensor] = torch._C._from_dlpack

_FIRST_TAG = 1 << 14  # Above those that programs pick by hand. Nothing is sent with it.
_TAGS_PER_LINK = 2
_SIZED_TAGS = 2_147_467_261  # A prime; with those before it they fit an int.
_TAG_SPACING = 1_327_207_756  # Its golden section, which keeps the links' tags far apart.
_SHORTEST_WAIT = 1e-3  # A shorter one rounds to 0, which means the group's own time-out.
_LONGEST_WAIT = 365 * 24 * 3600  # As in the core. Gloo's clock overflows at 292 years.
_REPORT_WAIT = 1.0  # For a peer that has just given up, in seconds.


class _Posted(NamedTuple):
    sends: bool
    peer: int
    tag: int
    number: int  # Among those alike in the above.
    size: int


class _Report(NamedTuple):
    missed: int
    reason: str
    posted: list[_Posted]


@dataclass
class _Stalled:
    posted: _Posted
    stall: _core.Stall
    shown: list[_Posted] | None = None  # To the peers.
    diagnosis: Exception | None = None
    grace: int = 2  # Further checks: what a peer sent before it left may still be landing.


class HostLink:
    on_gpu = False

    def __init__(self, group: Any, name: str, number: int, heartbeat: Heartbeat) -> None:
        self.name = name
        self._group, self._number, self._heartbeat = group, number, heartbeat
        self._rank, self._store = group.rank(), group.get_group_store()
        self._prefix = f"{heartbeat.prefix}/link-{number}/"
        self._open = OpenTransfers(group, self._prefix)
        self._writer = ThreadPoolExecutor(1, "evenmoe-link")
        self._counts = Counter[tuple[bool, int, int]]()
        self._unfinished: set[_Posted] = set()
        self._site: _core.WaitSite | None = None
        self._waiting: tuple[_Posted, int] | None = None  # With the interrupts before.
        self._stalled: _Stalled | None = None
        self._diagnosis: Exception | None = None
        heartbeat.links.append(weakref.ref(self))

    def post(self, messages: list[Message], _stream: int) -> Callable[[float, Any], None]:
        # Gloo's reader spins while a writer holds the connection, and on waking it preempts a
        # thread that has been computing. So one that has slept does the writing, as in PyTorch.
        try:
            started = self._writer.submit(self._start, messages)
        except RuntimeError:  # The interpreter is exiting.
            works = self._start(messages)
        else:
            try:
                works = started.result()
            except BaseException:
                started.exception()  # After Ctrl-C the writer still uses the caller's memory.
                raise

        def wait(timeout: float, site: _core.WaitSite) -> None:
            self._site, interrupts = site, _core.interrupts()
            deadline = time.monotonic() + min(timeout, _LONGEST_WAIT)
            for posted, work in reversed(works):
                self._waiting = posted, interrupts
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))
                except RuntimeError as error:
                    self._waiting = None
                    late = time.monotonic() >= deadline - _SHORTEST_WAIT
                    reason = f"did not arrive within {timeout:g} s" if late else _gone(error)
                    raise self._give_up(posted.peer, reason) from None
                finally:
                    self._waiting = None
                self._unfinished.remove(posted)

        return wait

    def inspect(self) -> None:
        """On the heartbeat's thread."""
        waiting, stalled = self._waiting, self._stalled
        if waiting is None or self._site is None or self._diagnosis is not None:
            self._stalled = None
        elif stalled is None or stalled.posted is not waiting[0]:
            self._stalled = _Stalled(waiting[0], _core.Stall(self._site, waiting[1]))
        elif stalled.diagnosis is None:
            stalled.diagnosis = self._diagnose(stalled)
        else:
            stalled.grace -= 1
            if stalled.grace == 0:
                self._diagnosis = stalled.diagnosis
                self._report(stalled.posted.peer, str(stalled.diagnosis))

    def _diagnose(self, stalled: _Stalled) -> Exception | None:
        peer, posted = stalled.posted.peer, sorted(self._unfinished)
        try:
            stalled.stall.check([peer], False)
        except PeerTimeoutError as error:
            return TimeoutError(str(error))
        except ValueError as error:
            return ValueError(str(error))
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            if posted != stalled.shown:
                stalled.shown = posted
                self._store.set(f"{self._prefix}posted/{self._rank}", json.dumps(posted))
            if self._store.check([key := f"{self._prefix}posted/{peer}"]):
                theirs = [_Posted(*entry) for entry in json.loads(self._store.get(key))]
                return _unequal(self._rank, posted, peer, theirs)
        return None

    def _start(self, messages: list[Message]) -> list[tuple[_Posted, Any]]:
        """Sends go first, so that nothing arrives while they are written."""
        batch = []
        for sends, peer, tag, capsule in sorted(messages, key=lambda message: not message[0]):
            data = from_capsule(capsule)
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
            if not tag and self.name == "gloo":
                start = self._open.send if posted.sends else self._open.receive
                return start(posted.peer, posted.number, data)
            return (self._group.send if posted.sends else self._group.recv)(
                [data], posted.peer, tag
            )
        except RuntimeError as error:
            raise self._give_up(posted.peer, _gone(error)) from None

    def _give_up(self, peer: int, reason: str) -> Exception:
        if self._diagnosis is not None:
            return self._diagnosis
        own, announced = self._report(peer, f"rank {peer} {reason}"), list[str]()

        def is_absent(other: int) -> bool:
            if self._site is not None and (
                why := self._heartbeat.reason_for_absence(self._site, other)
            ):
                announced[:] = [why]
                return True
            return self._heartbeat.board.has_ended(other)

        def report_of(other: int) -> _Report | None:
            key, deadline = f"{self._prefix}{other}", time.monotonic() + _REPORT_WAIT
            wait_until(lambda: is_absent(other) or self._store.check([key]), deadline)
            if not self._store.check([key]):
                return None
            announced.clear()
            missed, text, posted = json.loads(self._store.get(key))
            return _Report(missed, text, [_Posted(*entry) for entry in posted])

        cause: Exception = TimeoutError(own.reason)
        with suppress(RuntimeError):
            cause = _cause(self._rank, own, report_of)
        return TimeoutError(announced[0]) if announced else cause

    def _report(self, peer: int, reason: str) -> _Report:
        report = _Report(peer, reason, list(self._unfinished))
        with suppress(RuntimeError):  # The store may have gone with rank 0.
            self._store.set(f"{self._prefix}{self._rank}", json.dumps(report))
        self._disconnect()
        return report

    def _disconnect(self) -> None:
        """So that the peers learn at once. Gloo does it when a wait times out."""
        for peer in range(self._group.size() if self.name == "gloo" else 0):
            if peer != self._group.rank():
                with suppress(RuntimeError):
                    work = self._group.recv([torch.empty(1, device="cpu")], peer, _FIRST_TAG)
                    work.wait(timedelta(seconds=_SHORTEST_WAIT))


def _cause(rank: int, own: _Report, report_of: Callable[[int], _Report | None]) -> Exception:
    """Goes from each rank to the one that it missed, until one has left no report."""
    report, seen = own, {rank}
    while (other := report_of(report.missed)) is not None:
        if unequal := _unequal(rank, report.posted, report.missed, other.posted):
            return unequal
        if report.missed in seen:
            return TimeoutError(own.reason)  # They waited for each other.
        rank, report = report.missed, other
        seen.add(rank)
    return TimeoutError(report.reason + f" (as rank {rank} found)" * (report is not own))


def _unequal(rank: int, own: list[_Posted], peer: int, theirs: list[_Posted]) -> ValueError | None:
    sizes = {(not p.sends, p.tag, p.number): p.size for p in theirs if p.peer == rank}
    for sends, other, tag, number, size in sorted(own):
        # Sends with tag 0 may also come from plain PyTorch, which does not count them.
        if other == peer and tag and sizes.get((sends, tag, number), size) != size:
            return mismatch(rank, size, peer, sizes[sends, tag, number])
    return None


def _gone(error: RuntimeError) -> str:
    return "has gone, or given up: " + str(error).partition("\n")[0].partition(". ")[0]
