"""The core's links over a process group. All that they do is send and receive bytes."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from evenmoe._torch.library import error_message
from evenmoe.comm._heartbeat import Heartbeat
from evenmoe.comm._host_link import HostLink, Message, from_capsule


class NcclLink:
    name = "nccl"
    on_gpu = True

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device

    def post(self, messages: list[Message], stream: int) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream(stream)):
            batch = [
                distributed.P2POp(
                    distributed.isend if sends else distributed.irecv,
                    from_capsule(capsule),
                    group=self._group,
                    group_peer=peer,
                )
                for sends, peer, _, capsule in messages
            ]
            for work in distributed.batch_isend_irecv(batch):
                work.wait()  # It is the stream that waits.

    def abort(self) -> None:
        self._group._get_backend(self._device).abort()

    def _stream(self, handle: int) -> torch.cuda.Stream:
        current = torch.cuda.current_stream(self._device)
        if handle == current.cuda_stream:
            return current
        if handle == 0:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.ExternalStream(handle, self._device)


def connector(group: Any, heartbeat: Heartbeat) -> Callable[[str, int], HostLink | NcclLink]:
    """What a team calls for a new link. It does not keep the group alive."""
    reference, numbers = weakref.ref(group), itertools.count()

    def connect(device_type: str, index: int) -> HostLink | NcclLink:
        alive = reference()
        if alive is None:
            raise ValueError(error_message("Communicator", "group", "exist", "a destroyed one"))
        config = distributed.get_backend_config(alive)
        backends = dict(entry.split(":") for entry in config.split(","))
        if device_type == "cuda" and backends.get("cuda", "").startswith("nccl"):  # nccl2 too.
            return NcclLink(alive, torch.device("cuda", index))
        if "cpu" not in backends:
            rule = f"have a back end for {device_type} tensors"
            raise ValueError(error_message("Communicator", "group", rule, config))
        return HostLink(alive, backends["cpu"], next(numbers), heartbeat)

    return connect
