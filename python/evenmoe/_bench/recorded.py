"""The best peer's time for each cell of the default grid, as recorded on an H100 80GB HBM3.

The table comes from the measurements behind evenmoe's design, which used this benchmark's method
on vLLM 0.10.2, triton_kernels 3.7 and DeepGEMM 2.6.1.
"""

import csv
from functools import cache
from pathlib import Path

from evenmoe._bench.results import Result
from evenmoe._bench.workload import Row

NAME = "best peer, recorded"


def applies(device_name: str) -> bool:
    return "H100" in device_name


def result(row: Row, tokens: int) -> Result:
    absent = Result("skipped", note="none was recorded for this cell")
    return _table().get((row.format, *row.shape[1:], tokens), absent)


@cache
def _table() -> dict[tuple[object, ...], Result]:
    with Path(__file__).with_name("peers_h100.csv").open() as lines:
        return {
            (line["format"], *(int(line[size]) for size in "HIEKT")): Result(
                "ok", float(line["best_peer_us"]), f"{line['best_peer']}, on an H100 80GB HBM3"
            )
            for line in csv.DictReader(lines)
        }
