"""The protocol of the waits, in every interleaving. See tests/models/exchange.pml."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "models" / "exchange.pml"
pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")


def errors_found(folder, ranks, calls, fault=0):
    def output_of(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return done.stdout

    output_of("spin", f"-DRANKS={ranks}", f"-DCALLS={calls}", f"-DFAULT={fault}", "-a", MODEL)
    output_of("gcc", "-O1", "-DSAFETY", "-w", "-o", "pan", "pan.c")
    report = output_of("./pan")
    assert "max search depth too small" not in report
    return int(re.search(r"errors: (\d+)", report)[1])


@pytest.mark.parametrize(("ranks", "calls"), [(2, 3), (3, 1)])
def test_every_claim_holds(tmp_path, ranks, calls):
    assert errors_found(tmp_path, ranks, calls) == 0


@pytest.mark.parametrize("fault", ["NO_RELEASE", "NO_SECOND_WAIT", "NO_EPOCHS"])
def test_every_part_is_needed(tmp_path, fault):
    assert errors_found(tmp_path, 2, 2, fault) > 0
