"""The examples that train, against plain transformers."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import assert_close
from support.models import COMMON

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
        rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        command = [*launcher.split(), *rendezvous.split(), *command]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(
        [sys.executable, *command], env=environment, text=True, timeout=240
    )
    curve = json.loads(path.read_text())
    assert printed.count("  loss ") == len(curve) == STEPS
    return curve


@pytest.mark.own_processes
def test_training_under_torchrun_follows_plain_transformers(device, tmp_path):
    plain = train(tmp_path, device)
    assert plain[-1]["loss"] < plain[0]["loss"] - 0.5
    assert plain[0]["norm"] > 1  # So it is clipped.
    expected = [pytest.approx(point, rel=ROUNDING) for point in plain]
    assert train(tmp_path, device, 2) == expected


def test_a_dense_model_that_is_cut_into_experts_keeps_its_logits():
    import transformers

    cut = runpy.run_path(TRAIN.with_name("finetune.py"))["cut_into_experts"]
    config = transformers.LlamaConfig(**COMMON, initializer_range=0.15, tie_word_embeddings=True)
    dense, tokens = transformers.LlamaForCausalLM(config), torch.randint(96, (2, 9))
    sparse = cut(dense, 4)
    sparse.set_experts_implementation("evenmoe")
    assert_close(sparse(tokens).logits, dense(tokens).logits)
