"""Who runs in the layer suite."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from evenmoe._bench import grouped_mm, peers
from evenmoe._bench.workload import Matrices
from evenmoe._experts import experts

# Takes a copy of the weights, outside the timed part, and returns the block.
Contender = Callable[[Matrices], peers.Block]

OURS = "evenmoe"
BASELINE = "grouped_mm"


class Peer(NamedTuple):
    contender: Contender
    package: str
    default_on: str


PEERS = {
    BASELINE: Peer(grouped_mm.contender, "torch", "cuda"),
    "vllm": Peer(peers.vllm, "vllm", "cuda"),
    "triton_kernels": Peer(peers.triton_kernels, "triton_kernels", "cuda"),
    **{
        f"hf_{name}": Peer(partial(peers.transformers, name), "transformers", "cpu")
        for name in ("eager", "grouped_mm", "batched_mm")
    },
}


def _evenmoe(kernel: str, matrices: Matrices) -> peers.Block:
    return partial(experts, gate_up=matrices.gate_up, down=matrices.down, kernel=kernel)


def select(
    device: torch.device, kernels: Sequence[str], names: Sequence[str] | None
) -> dict[str, Contender]:
    """evenmoe with each kernel, then the named peers, or else the device's installed ones."""
    if names is None:
        names = [
            name
            for name, peer in PEERS.items()
            if peer.default_on == device.type and find_spec(peer.package)
        ]
    ours: dict[str, Contender] = {
        OURS if kernel == "auto" else f"{OURS} {kernel}": partial(_evenmoe, kernel)
        for kernel in kernels
    }
    return ours | {name: PEERS[name].contender for name in names}
