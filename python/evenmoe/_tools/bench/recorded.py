"""The best peer's time for each cell of the default grids, as recorded on an H100 80GB HBM3.

They were measured by this benchmark's method, on vLLM 0.10.2, triton_kernels 3.7, DeepGEMM 2.6.1,
Humming 0.1.21, SonicMoE 0.1.2, FlagGems and torch._grouped_mm.
"""

import csv
from functools import cache
from pathlib import Path

import torch

from evenmoe._tools.bench.suite import Result
from evenmoe._tools.bench.workload import SHAPES, Row
from evenmoe._torch import devices

NAME = "recorded"

_CARD = "H100 80GB HBM3"
_ABSENT = Result("skipped", note="none was recorded for this cell")
# Forward and backward, by (H, I, E, K, T).
_BACKWARD = {
    (*SHAPES["qwen"][1:], 4096): Result("ok", 2558.0, "SonicMoE"),
    (*SHAPES["qwen"][1:], 16384): Result("ok", 7345.0, "SonicMoE"),
    (*SHAPES["dsv3"][1:], 16384): Result("ok", 55200.0, "SonicMoE"),
    (*SHAPES["mixtral"][1:], 16384): Result("ok", 57200.0, "grouped_mm"),
    (*SHAPES["gptoss"][1:], 16384): Result("ok", 18400.0, "grouped_mm"),
    (1536, 256, 128, 8, 24576): Result("ok", 3318.0, "SonicMoE"),
    (4096, 512, 128, 8, 32768): Result("ok", 18216.0, "SonicMoE"),
    (4096, 1024, 128, 8, 32768): Result("ok", 33701.0, "SonicMoE"),
}
# By (E, K, block size, T).
_ALIGN = {
    (256, 8, 64, 16): Result("ok", 5.4, "vLLM"),
    (256, 8, 64, 4096): Result("ok", 12.7, "FlagGems"),
    (256, 8, 64, 16384): Result("ok", 20.7, "FlagGems"),
}


def applies(device: torch.device) -> bool:
    return _CARD in devices.info(device).name


def forward(row: Row, tokens: int) -> Result:
    key = row.kind, *row.shape[1:], tokens
    return _table().get(key, _ABSENT) if row.maxvio is None else _ABSENT


def backward(row: Row, tokens: int) -> Result:
    return _BACKWARD.get((*row.shape[1:], tokens), _ABSENT) if row.maxvio is None else _ABSENT


def align(experts: int, top_k: int, block_size: int, tokens: int) -> Result:
    return _ALIGN.get((experts, top_k, block_size, tokens), _ABSENT)


@cache
def _table() -> dict[tuple[object, ...], Result]:
    with Path(__file__).with_name("peers_h100.csv").open() as lines:
        return {
            (line["format"], *(int(line[size]) for size in "HIEKT")): Result(
                "ok", float(line["best_peer_us"]), line["best_peer"]
            )
            for line in csv.DictReader(lines)
        }
