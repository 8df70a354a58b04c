"""The protocols of the waits, in every interleaving. See tests/models."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parents[2] / "models"
pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")


def errors_found(folder, model, **constants):
    def output_of(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return done.stdout

    definitions = (f"-D{name}={value}" for name, value in ({"FAULT": 0} | constants).items())
    output_of("spin", *definitions, "-a", MODELS / f"{model}.pml")
    output_of("gcc", "-O1", "-DSAFETY", "-w", "-o", "pan", "pan.c")
    report = output_of("./pan")
    assert "max search depth too small" not in report
    return int(re.search(r"errors: (\d+)", report)[1])


@pytest.mark.parametrize(("ranks", "calls"), [(2, 3), (3, 1)])
def test_every_claim_holds(tmp_path, ranks, calls):
    assert errors_found(tmp_path, "exchange", RANKS=ranks, CALLS=calls) == 0


@pytest.mark.parametrize("fault", ["NO_RELEASE", "NO_SECOND_WAIT", "NO_EPOCHS"])
def test_every_part_is_needed(tmp_path, fault):
    assert errors_found(tmp_path, "exchange", RANKS=2, CALLS=2, FAULT=fault) > 0


@pytest.mark.parametrize(("calls", "units"), [(2, 1), (1, 2)])
def test_every_claim_of_the_overlap_holds(tmp_path, calls, units):
    assert errors_found(tmp_path, "overlap", CALLS=calls, UNITS=units) == 0


@pytest.mark.parametrize(
    "fault", ["NO_SENDER_RELEASE", "NO_CLAIMS", "NO_NOTICE_RELEASE", "NO_NOTICE_NUMBER"]
)
def test_every_part_of_the_overlap_is_needed(tmp_path, fault):
    assert errors_found(tmp_path, "overlap", CALLS=2, UNITS=1, FAULT=fault) > 0
