"""triton_kernels' table of matmuls, each crossed with the ways to launch it and to move its rows.

A GPU runs every crossing; the CPU a seeded sample.
"""

import csv
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import pytest

import evenmoe
from evenmoe import ops
from support import large
from support.matmul import Problem, type_named

LINES = Path(__file__).with_name("matmul_cases.csv").read_text("utf-8").splitlines()
CASES = list(csv.DictReader(line for line in LINES if not line.startswith("#")))
MOVES = ["none", "gather", "scatter", "both", "both fused"]
CPU_SAMPLE = 2


class Crossing(NamedTuple):
    block_m: int | None
    persistent: bool | None
    gammas: bool
    moves: str


CROSSINGS = [Crossing(*c) for c in itertools.product((16, 128), *[(False, True)] * 2, MOVES)]
# With no setting made, the fastest kernels are free to run.
UNTUNED = [Crossing(None, None, *c) for c in itertools.product((False, True), MOVES)]


def is_refused(case, crossing):
    if case["mode"] == "batched":
        return crossing.moves != "none"
    return crossing.moves == "both fused" and case["split_k"] != "1"


def problem_of(case, device):
    sizes = [int(case[name]) for name in "mnk"]
    types = type_named(case["act_dtype"]), type_named(case["weight_dtype"])
    routing = {name: int(case[name]) for name in ("experts", "top_k", "shards")}
    return Problem(device, *sizes, case["mode"], *types, **routing, fast=case["swizzle"] == "1")


def fault_of(problem, case, crossing):
    settings = ops.MatmulSettings(
        block_m=crossing.block_m,
        persistent=crossing.persistent,
        split_k=int(case["split_k"]),
        epilogue_subtile=int(case["epilogue_subtile"]) if case["epilogue_subtile"] else None,
        fused_scatter=crossing.moves == "both fused",
    )
    gather = crossing.moves not in ("none", "scatter")
    scatter = crossing.moves not in ("none", "gather")
    if not is_refused(case, crossing):
        gammas = problem.gammas if crossing.gammas else None
        return problem.fault(settings, gather, scatter, gammas=gammas)
    arguments = problem.arguments(gather, scatter)
    error, words = evenmoe.InapplicableError, "split_k to be 1 with fused_scatter"
    if case["mode"] == "batched":
        slots = problem.token_of.int()
        arguments["gather"] = ops.GatherIndex(slots, slots) if gather else None
        arguments["scatter"] = ops.ScatterIndex(slots, slots) if scatter else None
        error, words = ValueError, "left out for a batched x"
    with pytest.raises(error, match=words):
        ops.grouped_matmul(**arguments, settings=settings)
    return None


def parameter(number):
    case = CASES[number]
    weights = int(case["experts"]) * int(case["n"]) * int(case["k"])
    name = "-".join([str(number), *filter(None, case.values())])
    return pytest.param(number, id=name, marks=[large] if weights > 2**29 else [])


def test_the_table_is_whole():
    assert (len(CASES), len(CROSSINGS)) == (74, 40)


@pytest.mark.parametrize("number", list(map(parameter, range(len(CASES)))))
def test_a_case_of_the_table(device, number):
    case, crossings = CASES[number], CROSSINGS + UNTUNED
    if device.type == "cpu":
        refused = [crossing for crossing in crossings if is_refused(case, crossing)]
        others = [crossing for crossing in CROSSINGS if crossing not in refused]
        crossings = refused + random.Random(number).sample(others, CPU_SAMPLE)
    problem, faults = problem_of(case, device), []
    for crossing in crossings:
        try:
            fault = fault_of(problem, case, crossing)
        except (Exception, pytest.fail.Exception) as error:
            fault = repr(error)
        if fault is not None:
            faults.append(f"{crossing}: {fault}")
    assert not faults, f"{len(faults)} of {len(crossings)} crossings:\n" + "\n".join(faults)
