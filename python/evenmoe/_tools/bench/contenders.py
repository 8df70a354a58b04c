"""Who runs in the layer suite."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from evenmoe import experts
from evenmoe._tools.bench import grouped_mm
from evenmoe._tools.bench.peers import transformers, triton_kernels, vllm
from evenmoe._tools.bench.suite import OURS
from evenmoe._tools.bench.workload import PLAIN, Block, Matrices, rounds_activations

# Takes a copy of the weights, outside the timed part, and returns the block.
Contender = Callable[[Matrices], Block]

BASELINE = "grouped_mm"


class Peer(NamedTuple):
    contender: Contender
    package: str
    default_on: str
    formats: Sequence[str] = (PLAIN,)


PEERS = {
    BASELINE: Peer(grouped_mm.contender, "torch", "cuda"),
    "vllm": Peer(vllm.triton, "vllm", "cuda", (PLAIN, "fp8_block")),
    "marlin": Peer(vllm.marlin, "vllm", "cuda", ("mxfp4",)),
    "triton_kernels": Peer(triton_kernels.build, "triton_kernels", "cuda", (PLAIN, "mxfp4")),
    **{
        f"hf_{name}": Peer(partial(transformers.build, name), "transformers", "cpu")
        for name in ("eager", "grouped_mm", "batched_mm")
    },
}


def _evenmoe(kernel: str, matrices: Matrices) -> Block:
    rounded = rounds_activations(matrices.format)
    return partial(experts, **matrices._asdict(), kernel=kernel, quantize_activations=rounded)


def _peer(name: str, matrices: Matrices) -> Block:
    peer = PEERS[name]
    if matrices.format not in peer.formats:
        raise NotImplementedError(f"it is run with {' and '.join(peer.formats)} only")
    return peer.contender(matrices)


def select(
    device: torch.device, formats: set[str], kernels: Sequence[str], names: Sequence[str] | None
) -> dict[str, Contender]:
    """evenmoe with each kernel, then the named peers, or else the installed ones that suit."""
    if names is None:
        names = [
            name
            for name, peer in PEERS.items()
            if peer.default_on == device.type
            and formats & set(peer.formats)
            and find_spec(peer.package)
        ]
    ours: dict[str, Contender] = {
        OURS if kernel == "auto" else f"{OURS} {kernel}": partial(_evenmoe, kernel)
        for kernel in kernels
    }
    return ours | {name: partial(_peer, name) for name in names}
