"""A rank is killed at each phase of a buffer's life. EVENMOE_KILLS adds so many random moments."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ep import kill_job as job
from support.ranks import GPUS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PHASES = [*job.PHASES, *(f"training-{n}" for n in range(int(os.environ.get("EVENMOE_KILLS", 0))))]
SLACK = 2.5  # Seconds for finding the cause, and for a busy machine. Less than a second time-out.
NCCL_ABORT = 5.0


def case(device, transport, phases, overlap="auto"):
    name = f"{device}-processes-{transport}" + "-overlapped" * (overlap == "always")
    return pytest.param(device, transport, phases, overlap, id=name)


CASES = [
    case("cpu", transport, PHASES) for transport in ("symmetric", "collective", "hierarchical")
]
CASES += [case("cpu", "symmetric", [p for p in PHASES if "training" in p], "always")]
if GPUS:
    CASES += [case("cuda", "symmetric", PHASES), case("cuda", "nccl", ["combine", "backward"])]


def blamed(message):
    """NCCL can only say which ranks it may be."""
    named = re.search(r"ranks? ((?:\d+|, | and )+) (?:did not arrive|has gone)", message)
    assert named, message
    return [int(rank) for rank in re.findall(r"\d+", named[1])]


def check(result, victim, transport):
    slack, ranks = SLACK + NCCL_ABORT * (transport == "nccl"), job.ranks_for(transport)
    assert result["statuses"] == [-signal.SIGKILL * (rank == victim) for rank in range(ranks)]
    assert result["files"] == []
    assert len(result["survivors"]) == ranks - 1
    for report in result["survivors"]:
        first, later, destroy = (
            report["first"],
            report.get("later", report["first"]),
            report["destroy"],
        )
        for error in (first["error"], later["error"]):
            assert str(error).startswith("PeerTimeoutError")
            assert victim in blamed(error) if transport == "nccl" else blamed(error) == [victim]
        assert first["time"] - result["death"] < job.TIMEOUT + slack
        assert destroy["error"] is None
        assert destroy["time"] - first["time"] < slack
        assert report["held"] == []
        assert report["computes"]


@pytest.mark.parametrize(("device", "transport", "phases", "overlap"), CASES)
def test_the_survivors_name_it_and_leave_nothing(device, transport, phases, overlap, tmp_path):
    command = [sys.executable, job.__file__, device, transport, tmp_path, *phases]
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # The ranks change folder.
    environment = os.environ | {"PYTHONPATH": search_path, "EVENMOE_OVERLAP": overlap}
    output = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout
    results = json.loads(output.splitlines()[-1])
    assert list(results) == phases
    for phase, result in results.items():
        try:
            check(result, job.victim_of(phase, transport), transport)
        except AssertionError as error:
            error.add_note(f"At {phase}: {json.dumps(result, indent=1)}")
            raise
    assert not list(Path("/dev/shm").glob("*evenmoe*"))
