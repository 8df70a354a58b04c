"""A thread that carries the statuses of a team of processes through their group's store.

A rank says when it exits, and why, and where it has been waiting for long. Only a wait that has
stalled asks for its peers' statuses. The core's status board decides what follows from them.
"""

import atexit
import json
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import distributed

from evenmoe import _core
from evenmoe._torch.errors import PeerTimeoutError
from evenmoe.comm._errors import describe

INTERVAL = 0.05  # Seconds between the checks of a stalled wait, as in the core.
_EXIT_WAIT = 1.0  # Seconds that an exit waits for the store, whose folder or host may have gone.
_LINGER = (
    0.5  # Seconds for the peers to read its status, where the store may end with this process.
)


class Blocking(Protocol):
    """What blocks its thread in a back end, so that only another thread can end the wait."""

    def inspect(self) -> None: ...


class Heartbeat:
    def __init__(self, store: Any, rank: int) -> None:
        self.board, self.links = _core.process_board(rank), list[weakref.ref[Blocking]]()
        self.gpus: set[torch.device] = set()  # On which this rank queues work for its peers.
        # A store outlives restarts and groups, and their statuses are stale. Ranks that
        # count differently only hear nothing of each other.
        generation = store.add(f"evenmoe/generation/{rank}", 1)
        self.prefix = f"evenmoe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.{generation}"
        self._store = distributed.PrefixStore(self.prefix, store)  # type: ignore[attr-defined]
        self._rank, self._process = rank, os.getpid()
        self._published: object = None
        self._store_has_gone = False
        self._exiting = threading.Event()
        self._publish()
        self._thread = threading.Thread(
            target=_run, args=(weakref.ref(self), self._exiting), name="evenmoe", daemon=True
        )
        self._thread.start()
        _heartbeats.add(self)
        # A child of multiprocessing runs no atexit handler, and keeps none of its parent's these.
        multiprocessing.util.Finalize(None, _announce_exit, exitpriority=100)
        atexit.unregister(_announce_exit)
        atexit.register(_announce_exit)

    def fetch(self, ranks: Iterable[int]) -> None:
        try:
            for rank in () if self._store_has_gone else ranks:
                if rank != self._rank and self._store.check([str(rank)]):
                    status = json.loads(self._store.get(str(rank)))
                    status[1] = [(site, reason.encode()) for site, reason in status[1]]
                    self.board.set_status(rank, status)
        except RuntimeError:
            self._store_has_gone = True

    def reason_for_absence(self, site: _core.WaitSite, rank: int) -> str | None:
        """Why a rank will not come, if it has said."""
        self.fetch([rank])
        try:
            _core.Stall(site, _core.interrupts()).check([rank], True)
        except PeerTimeoutError as error:
            return str(error)
        return None

    def _publish(self) -> None:
        status = self.board.status(self._rank)
        if status == self._published or self._store_has_gone:
            return
        self._published, (process, quit, *rest) = status, status
        reasons = [(site, reason.decode(errors="replace")) for site, reason in quit]
        try:
            self._store.set(str(self._rank), json.dumps([process, reasons, *rest]))
        except RuntimeError:
            self._store_has_gone = True

    def _tick(self) -> bool:
        """Whether a wait has stalled."""
        for reference in list(self.links):
            if (link := reference()) is None:
                self.links.remove(reference)
            else:
                link.inspect()
        self._publish()
        self.fetch(wanted := self.board.take_wanted())
        return bool(wanted)


_heartbeats = weakref.WeakSet[Heartbeat]()


def _run(reference: weakref.ref[Heartbeat], exiting: threading.Event) -> None:
    stalled = last = False
    while not last:
        last = exiting.wait(INTERVAL if stalled else 2 * INTERVAL)
        if (heartbeat := reference()) is None:
            return
        stalled = heartbeat._tick()
        del heartbeat


def _announce_exit() -> None:
    heartbeats = [m for m in _heartbeats if m._process == os.getpid() and not m._exiting.is_set()]
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # A launcher's, which has caught the cause; or the program's.
        error = error.__context__ or (error if error.code else None)
    for heartbeat in heartbeats:
        if error is None:
            for gpu in heartbeat.gpus:  # Its last call is over only once the GPU has made it.
                with suppress(RuntimeError):
                    torch.cuda.synchronize(gpu)
        # At the end of a job the store may be gone, and PyTorch would log that.
        if heartbeat.board.has_ended(0) or (error is None and not distributed.is_initialized()):
            heartbeat._store_has_gone = True
        cause = "" if error is None else f" with {describe(error)}"
        heartbeat.board.leave(f"has gone: it exited{cause}", error is not None)
    for heartbeat in heartbeats:
        heartbeat._exiting.set()
    deadline = time.monotonic() + _EXIT_WAIT
    for heartbeat in heartbeats:
        heartbeat._thread.join(max(deadline - time.monotonic(), 0))
    if error is not None and any(heartbeat._rank == 0 for heartbeat in heartbeats):
        time.sleep(_LINGER)


def hear_interrupts() -> None:
    """Lets Ctrl-C end the waits that Python cannot break, unless the program handles it itself."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.hear_interrupts()
