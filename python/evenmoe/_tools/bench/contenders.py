"""Who runs in the layer suite."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from evenmoe import experts
from evenmoe._tools.bench import grouped_mm
from evenmoe._tools.bench.peers import humming, marlin, sonicmoe, transformers, triton_kernels, vllm
from evenmoe._tools.bench.suite import OURS
from evenmoe._tools.bench.workload import PLAIN, Block, Builder, Matrices, Row, interleaved

BASELINE = "grouped_mm"

# A contender's ways to compute a row, by name. The fastest that is right counts.
Forms = Callable[[Row], Mapping[str, Builder]]


class Contender(NamedTuple):
    forms: Forms
    interleaves: bool = False  # Whether it holds gate_up, and so its gradient, interleaved.

    def arranged(self, matrices: Matrices) -> Matrices:
        gate_up, down = matrices
        return Matrices(interleaved(gate_up), down) if self.interleaves else matrices


class Peer(NamedTuple):
    forms: Forms
    package: str
    default_on: str
    kinds: Sequence[str] = (PLAIN,)  # Of the rows that it takes.
    trains: bool = False
    interleaves: bool = False


def one_form(builder: Builder) -> Forms:
    return lambda row: {"": builder}


PEERS = {
    BASELINE: Peer(one_form(grouped_mm.contender), "torch", "cuda"),
    "vllm": Peer(one_form(vllm.triton), "vllm", "cuda", (PLAIN, "fp8_block")),
    "marlin": Peer(one_form(marlin.build), "vllm", "cuda", marlin.KINDS),
    "triton_kernels": Peer(
        one_form(triton_kernels.build), "triton_kernels", "cuda", (PLAIN, "mxfp4")
    ),
    "humming": Peer(humming.forms, "humming", "cuda", humming.KINDS),
    "sonicmoe": Peer(one_form(sonicmoe.build), "sonicmoe", "cuda", trains=True, interleaves=True),
    **{
        f"hf_{name}": Peer(one_form(partial(transformers.build, name)), "transformers", "cpu")
        for name in ("eager", "grouped_mm", "batched_mm")
    },
}


def _evenmoe(kernel: str, invariant: bool, row: Row) -> Mapping[str, Builder]:
    call = partial(
        experts, kernel=kernel, quantize_activations=row.rounded, bitwise_invariance=invariant
    )

    def build(matrices: Matrices) -> Block:
        return partial(call, **matrices._asdict())

    return {"": build}


def _peer(peer: Peer, row: Row) -> Mapping[str, Builder]:
    if row.kind not in peer.kinds:
        raise NotImplementedError(f"it is run with {', '.join(peer.kinds)} only")
    return peer.forms(row)


def ours(kernels: Sequence[str], invariance: bool) -> dict[str, Contender]:
    """evenmoe with each kernel and, if asked, with each again under ``bitwise_invariance``."""
    columns = {}
    for kernel in kernels:
        name = OURS if kernel == "auto" else f"{OURS} {kernel}"
        columns[name] = Contender(partial(_evenmoe, kernel, False))
        if invariance:
            columns[f"{name} invariant"] = Contender(partial(_evenmoe, kernel, True))
    return columns


def installed(device: torch.device, rows: Sequence[Row], backward: bool) -> list[str]:
    """The peers that can be imported, and that suit the device and any of the rows."""
    return [
        name
        for name, peer in PEERS.items()
        if peer.default_on == device.type
        and (peer.trains or not backward)
        and any(row.kind in peer.kinds for row in rows)
        and find_spec(peer.package)
    ]


def peers(names: Sequence[str]) -> dict[str, Contender]:
    return {name: Contender(partial(_peer, PEERS[name]), PEERS[name].interleaves) for name in names}
