"""The command line, and the benchmark's parts. No time is asserted."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import evenmoe
from evenmoe import _devices, _reference
from evenmoe._bench import contenders, floor, grouped_mm, workload
from evenmoe._cli import main
from models import rms, tiny_model

SHAPE = "64,32,8,2"


def test_python_m_evenmoe_gives_the_projects_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    printed = subprocess.check_output([sys.executable, "-m", "evenmoe", "--version"], text=True)
    assert printed.split() == ["evenmoe", project["version"]]


def test_info_lists_every_kernel(device, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(kernel in printed for kernel in _devices.info(device).kernels)


def test_run_with_a_shape(device, capsys):
    assert main(["run", "--shape", SHAPE, "--tokens", "9", "--device", device.type]) == 0
    printed = capsys.readouterr().out
    assert "H=64, I=32, E=8, K=2" in printed
    assert "ok: error" in printed


def test_run_with_a_checkpoint(tmp_path, capsys):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    command = ["run", "--model", str(tmp_path), "--device", "cpu"]
    assert main([*command, "--layer", "1"]) == 0
    assert "H=64, I=24, E=16, K=4, torch.float32" in capsys.readouterr().out
    assert main(command) == 2
    assert "which is dense" in capsys.readouterr().err


def test_run_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr("evenmoe._cli.run.experts", lambda *a, **k: 1.1 * evenmoe.experts(*a, **k))
    assert main(["run", "--shape", SHAPE, "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option",
    [
        ("--shape", "llama"),
        ("--shape", "8,8,2,3"),
        ("--tokens", "0"),
        ("--dtype", "int8"),
        ("--device", "tpu"),
    ],
    ids=str,
)
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *option])
    assert f"{option[0]}: expected" in capsys.readouterr().err


def bench(device, folder, *options):
    path = folder / "results.json"
    status = main(
        [
            "bench",
            "--shapes",
            SHAPE,
            "--tokens",
            "1",
            "40",
            "--seconds",
            "0.003",
            "--device",
            device,
            "--json",
            str(path),
            *options,
        ]
    )
    return status, json.loads(path.read_text())


@pytest.fixture
def known_rates(monkeypatch):
    monkeypatch.setattr(floor, "measure", lambda *_: floor.Rates(flops=1e9, bytes=1e9))


def statuses(document, name):
    return [cell["results"][name]["status"] for cell in document["cells"]]


def test_bench_writes_a_table_json_and_a_plot(device, tmp_path, capsys):
    kernel = _devices.info(device).kernels[0]
    status, document = bench(device.type, tmp_path, "--kernels", "auto", kernel, "--contenders")
    assert status == 0
    assert statuses(document, "evenmoe") == statuses(document, f"evenmoe {kernel}") == ["ok", "ok"]
    assert list(document["geometric_mean"]) == [f"evenmoe {kernel}"]
    assert "geometric mean" in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("known_rates")
def test_bench_runs_transformers_beside_the_floor(tmp_path):
    status, document = bench("cpu", tmp_path)
    assert status == 0
    for name in ("hf_eager", "hf_grouped_mm", "hf_batched_mm"):
        assert statuses(document, name) == ["ok", "ok"]
    expert = 3 * 64 * 32
    floors = [cell["floor_us"] for cell in document["cells"]]
    assert floors == pytest.approx([2 * 2 * expert / 1e3, 2 * 40 * 2 * expert / 1e3])


@pytest.mark.usefixtures("known_rates")
def test_a_peer_that_fails_or_errs_does_not_end_the_run(monkeypatch, tmp_path, capsys):
    def broken(matrices):
        raise ImportError("no such kernel")

    monkeypatch.setitem(contenders.PEERS, "broken", contenders.Peer(broken, "torch", "cpu"))
    lazy = contenders.Peer(lambda matrices: lambda x, ids, weights: x, "torch", "cpu")
    monkeypatch.setitem(contenders.PEERS, "lazy", lazy)
    status, document = bench("cpu", tmp_path, "--contenders", "broken", "lazy")
    assert status == 0
    assert statuses(document, "broken") == ["failed", "failed"]
    assert statuses(document, "lazy") == ["wrong", "wrong"]
    assert document["geometric_mean"] == {}
    assert "broken failed: ImportError: no such kernel" in capsys.readouterr().out


@pytest.mark.usefixtures("known_rates")
def test_bench_fails_if_evenmoe_is_wrong(monkeypatch, tmp_path):
    monkeypatch.setattr(contenders, "experts", lambda x, *_, **__: x)
    assert bench("cpu", tmp_path, "--contenders")[0] == 1


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_baseline_computes_the_layer(device, tokens):
    shape = workload.Shape("small", 64, 32, 8, 2)
    batch = workload.random_batch(shape, tokens, torch.bfloat16, device)
    matrices = workload.random_matrices(shape, torch.bfloat16, device)[1]
    y, expected = grouped_mm.pipeline(*batch, *matrices), _reference.experts(*batch, *matrices)
    assert rms(y - expected) <= torch.finfo(torch.bfloat16).eps * rms(expected)
