"""The examples that train, against plain transformers."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import assert_close, skip_without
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

    cut = runpy.run_path(str(TRAIN.with_name("finetune.py")))["cut_into_experts"]
    config = transformers.LlamaConfig(**COMMON, initializer_range=0.15, tie_word_embeddings=True)
    dense, tokens = transformers.LlamaForCausalLM(config), torch.randint(96, (2, 9))
    sparse = cut(dense, 4)
    sparse.set_experts_implementation("evenmoe")
    assert_close(sparse(tokens).logits, dense(tokens).logits)


def run(name, monkeypatch, *arguments):
    monkeypatch.syspath_prepend(TRAIN.parent)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(TRAIN.with_name(name)), run_name="__main__")


def test_lora_learns_over_bf16_and_4_bits_as_plain_peft_does(device, tmp_path, monkeypatch):
    import transformers

    skip_without("peft")
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.save_pretrained(tmp_path)
    sizes = {"vocab_size": len(tokenizer), "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**COMMON | sizes, initializer_range=0.15)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    files = "--model", tmp_path, "--plot", tmp_path / "plot.png", "--json", tmp_path / "loss.json"
    options = f"--runs plain bf16 nvfp4 --experts 2 --steps 6 --rate 0.02 --device {device}"
    run("lora.py", monkeypatch, *files, *options.split())
    curves = json.loads((tmp_path / "loss.json").read_text())
    for curve in curves.values():
        assert curve["held_out"][1] < curve["held_out"][0] - 0.5
    assert curves["bf16"]["training"] == pytest.approx(curves["plain"]["training"], rel=2**-7)
    assert curves["nvfp4"]["training"] != curves["bf16"]["training"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_cost_of_a_lora_step_is_reported(device, monkeypatch, capsys):
    skip_without("peft")
    options = f"mxfp4 --layers 1 --width 64 --vocabulary 96 --tokens 8 --steps 1 --device {device}"
    run("lora_cost.py", monkeypatch, *options.split())
    assert re.search(r"mxfp4: [\d.]+ s a step, [\d.]+ GB", capsys.readouterr().out)


def test_a_small_model_learns_in_fp8_as_in_bf16(device, tmp_path, monkeypatch):
    files = "--plot", tmp_path / "plot.png", "--json", tmp_path / "loss.json"
    options = f"--seeds 1 --steps 30 --batch 4 --width 32 --layers 1 --device {device}"
    run("fp8_training.py", monkeypatch, *files, *options.split())
    (wide,), (narrow,) = json.loads((tmp_path / "loss.json").read_text()).values()
    assert narrow["held_out"][0] < narrow["training"][0] - 1
    assert narrow["held_out"] == pytest.approx(wide["held_out"], rel=0.01)
    assert narrow["training"] != wide["training"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
