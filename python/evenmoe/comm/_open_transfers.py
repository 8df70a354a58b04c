"""Transfers over Gloo with tag 0, whose other end may be plain PyTorch, and so cannot say its size.

A message lands in a long range of untouched pages, where random marks show how far it reached. A
mark that is all but overwritten may be chance, so a sender of ours notes in the store whenever its
size changes, which decides the matter.
"""

import mmap
import secrets
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

_ROOM = 1 << 34
_MAP_NORESERVE = 0x4000
_MARK = secrets.token_bytes(8)
_MIN_MATCH = 4  # So many bytes of a mark are no chance.


class OpenTransfers:
    def __init__(self, group: Any, prefix: str) -> None:
        self.group, self._prefix = group, prefix
        self._sizes: dict[int, int] = {}  # The last that was sent to each peer.

    def send(self, peer: int, number: int, data: Tensor) -> Any:
        if self._sizes.get(peer) != data.nbytes:
            self._sizes[peer] = data.nbytes
            key = f"{self._prefix}sizes/{self.group.rank()}/{peer}"
            self.group.get_group_store().append(key, f"{number}:{data.nbytes} ")
        return self.group.send([data], peer, 0)

    def receive(self, peer: int, number: int, target: Tensor) -> "_Receive":
        return _Receive(self, peer, number, target)

    def size_sent(self, peer: int, number: int) -> int | None:
        store, key = self.group.get_group_store(), f"{self._prefix}sizes/{peer}/{self.group.rank()}"
        changes = store.get(key).split() if store.check([key]) else []
        pairs = (tuple(map(int, change.split(b":"))) for change in reversed(changes))
        return next((size for first, size in pairs if first <= number), None)


class _Receive:
    def __init__(self, transfers: OpenTransfers, peer: int, number: int, target: Tensor) -> None:
        self._transfers, self._peer, self._number, self._target = transfers, peer, number, target
        size, flags = target.nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE
        try:
            self._pages = mmap.mmap(-1, size + _ROOM, flags)
        except OSError:  # Address space is limited.
            self._pages = mmap.mmap(-1, 2 * size + len(_MARK), flags)
        last = min(size, len(_MARK))
        self._pages[size - last : size + len(_MARK)] = _MARK[-last:] + _MARK
        self._landing = torch.frombuffer(self._pages, dtype=torch.uint8)
        self._work = transfers.group.recv([self._landing], peer, 0)

    def wait(self, timeout: timedelta) -> None:
        self._work.wait(timeout)
        size, rank = self._target.nbytes, self._transfers.group.rank()
        if self._pages[size : size + len(_MARK)] != _MARK:
            raise mismatch(rank, size, self._peer, "more")
        if self._pages[size - 1] == _MARK[-1] and self._falls_short(size):
            raise mismatch(rank, size, self._peer, "fewer")
        self._target.copy_(self._landing[:size])

    def _falls_short(self, size: int) -> bool:
        def marked(count: int) -> bool:
            return 0 < count <= size and self._pages[size - count : size] == _MARK[-count:]

        sent = self._transfers.size_sent(self._peer, self._number)
        return marked(_MIN_MATCH) or (sent is not None and marked(size - sent))


def mismatch(rank: int, size: int, peer: int, got: object) -> ValueError:
    return ValueError(f"expected rank {peer} to post {size} bytes like rank {rank}, got {got}")
