"""examples/train.py against plain transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TRAIN = Path(__file__).parents[2] / "examples" / "train.py"
STEPS = 4
ROUNDING = 1e-5  # Relative, for fp32 sums in another order.


def train(folder, device, ranks=None):
    """The curve on so many ranks, or that of plain transformers."""
    path = folder / f"{ranks}.json"
    command = [TRAIN, "--steps", str(STEPS), "--device", device.type, "--json", path]
    if ranks is None:
        command.append("--plain")
    else:
        launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
        meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        command = [*launcher.split(), *meeting.split(), *command]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(
        [sys.executable, *command], env=environment, text=True, timeout=240
    )
    curve = json.loads(path.read_text())
    assert printed.count("  loss ") == len(curve) == STEPS
    return curve


def test_training_on_any_number_of_ranks_follows_plain_transformers(device, tmp_path):
    plain = train(tmp_path, device)
    assert plain[-1]["loss"] < plain[0]["loss"] - 0.5
    assert all(point["experts_norm"] > 0 < point["dense_norm"] for point in plain)
    expected = [pytest.approx(point, rel=ROUNDING) for point in plain]
    # On a GPU each process costs a context, and those that share one take turns.
    for ranks in (1, 2, 4) if device.type == "cpu" else (2,):
        assert train(tmp_path, device, ranks) == expected, f"on {ranks} ranks"
