"""Who runs in the layer suite."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from evenmoe._bench import grouped_mm, peers
from evenmoe._bench.workload import AnyMatrices, Matrices, rounds_activations
from evenmoe._experts import experts

# Takes a copy of the weights, outside the timed part, and returns the block.
Contender = Callable[[AnyMatrices], peers.Block]

OURS = "evenmoe"
BASELINE = "grouped_mm"


class Peer(NamedTuple):
    contender: Callable[[Matrices], peers.Block]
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


def _evenmoe(kernel: str, matrices: AnyMatrices) -> peers.Block:
    rounded = not isinstance(matrices, Matrices) and rounds_activations(matrices.down.format)
    return partial(experts, **matrices._asdict(), kernel=kernel, quantize_activations=rounded)


def _peer(name: str, matrices: AnyMatrices) -> peers.Block:
    if not isinstance(matrices, Matrices):
        raise NotImplementedError("it is run with plain weights only")
    return PEERS[name].contender(matrices)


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
    return ours | {name: partial(_peer, name) for name in names}
