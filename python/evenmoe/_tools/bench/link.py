"""What joins the ranks, and a plain copy across it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evenmoe._tools.bench.ranks import Program, ThreadRanks
from evenmoe.ep.buffer import create_nvl_single_owner_tensor, pad_dim0_for_alignment


def describe(devices: Sequence[torch.device], transport: str = "auto") -> str:
    if transport in ("collective", "hierarchical"):
        return "the ranks are threads, whose messages are copies through host memory"
    gpus = len(set(devices))
    if devices[0].type == "cpu":
        return "the ranks are threads, and the link is host memory, not NVLink"
    if gpus == 1:
        return "the ranks share one GPU, and the link is its memory (HBM), not NVLink"
    between = "what joins the GPUs (NVLink where they have it, or else PCIe)"
    if gpus == len(devices):
        return f"each of the {gpus} ranks has a GPU, and the link is {between}"
    return f"the ranks share {gpus} GPUs, and the link is memory (HBM) within one, else {between}"


def neighbours(devices: Sequence[torch.device]) -> list[int]:
    """For each rank the next one on another device, or if there is none simply the next."""
    ranks = len(devices)

    def neighbour(rank: int) -> int:
        following = [(rank + step) % ranks for step in range(1, ranks + 1)]
        return next((peer for peer in following if devices[peer] != devices[rank]), following[0])

    return [neighbour(rank) for rank in range(ranks)]


def plain_copy(
    group: ThreadRanks, moved: Sequence[int], repeats: int, sources: Sequence[int] | None = None
) -> Program:
    """On each rank, reads and writes so many bytes in all, with one end in a peer's memory.

    A rank writes to its neighbour, or else reads from its entry of ``sources``. It negates the
    words on the way: copy_() may run on the copy engines, or on any SM.
    """
    words = [(nbytes + 31) // 32 * 4 for nbytes in moved]  # Both ends take whole vectors.
    busy = [rank for rank, count in enumerate(words) if count]
    peers = neighbours(group.devices) if sources is None else sources

    def map_far_ends(rank: int) -> dict[int, Tensor]:
        """Collective, so every rank maps every copy's."""
        team, device = group.teams[rank], group.devices[rank]
        return {
            user: create_nvl_single_owner_tensor(
                [pad_dim0_for_alignment([words[user]], torch.int32, device=device)],
                torch.int32,
                peers[user],
                rank,
                team,
                device=device,
            )
            for user in busy
        }

    mapped, ends = group.each(map_far_ends), {}
    for rank in busy:
        far = mapped[rank][rank][: words[rank]].fill_(1)
        near = torch.ones_like(far)
        ends[rank] = (near, far) if sources is None else (far, near)
    return Program(group, lambda rank: torch.neg(ends[rank][0], out=ends[rank][1]), repeats, busy)
