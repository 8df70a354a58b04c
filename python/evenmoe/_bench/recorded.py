"""The best peer's time for each cell of the default grids, as recorded on an H100 80GB HBM3.

They were measured by this benchmark's method, on vLLM 0.10.2, triton_kernels 3.7, DeepGEMM 2.6.1,
FlagGems and torch._grouped_mm.
"""

import csv
from functools import cache
from pathlib import Path

import torch

from evenmoe import _devices
from evenmoe._bench.results import Result
from evenmoe._bench.workload import SHAPES, Row

NAME = "recorded"

_CARD = "H100 80GB HBM3"
_ABSENT = Result("skipped", note="none was recorded for this cell")
# Forward and backward, by (H, I, E, K, T).
_BACKWARD_US = {
    (*SHAPES[name][1:], 16384): us
    for name, us in {"qwen": 9400, "mixtral": 57200, "gptoss": 18400, "dsv3": 59800}.items()
}
# By (E, K, block size, T).
_ALIGN = {
    (256, 8, 64, 16): Result("ok", 5.4, "vLLM"),
    (256, 8, 64, 4096): Result("ok", 12.7, "FlagGems"),
    (256, 8, 64, 16384): Result("ok", 20.7, "FlagGems"),
}


def applies(device: torch.device) -> bool:
    return _CARD in _devices.info(device).name


def forward(row: Row, tokens: int) -> Result:
    key = row.format, *row.shape[1:], tokens
    return _table().get(key, _ABSENT) if row.maxvio is None else _ABSENT


def backward(row: Row, tokens: int) -> Result:
    us = _BACKWARD_US.get((*row.shape[1:], tokens))
    return Result("ok", float(us), "grouped_mm") if us and row.maxvio is None else _ABSENT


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
