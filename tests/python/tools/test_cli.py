"""The command line, and the benchmark across ranks. No time is asserted."""

import argparse
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import evenmoe
from evenmoe import _core
from evenmoe._tools import reference
from evenmoe._tools.bench import ep_layer, ep_suite, link, skew
from evenmoe._tools.cli import main
from evenmoe._tools.cli import options as cli_options
from evenmoe._torch import devices as _devices
from support import problem
from support.models import tiny_model
from support.ranks import dealt

SHAPE = "64,32,8,2"


def test_python_m_evenmoe_gives_the_projects_version():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    printed = subprocess.check_output([sys.executable, "-m", "evenmoe", "--version"], text=True)
    assert printed.split() == ["evenmoe", project["version"]]


def test_info_lists_every_kernel(device, capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(kernel in printed for kernel in _devices.info(device).kernels)


def test_hopper_has_a_kernel_for_single_tokens_as_the_cpu_pretends(monkeypatch, capsys):
    cpu = torch.device("cpu")
    with pytest.raises(ValueError, match="got 'hopper_token'"):
        cli_options.check_kernel("--kernel", "hopper_token", cpu)
    hopper = SimpleNamespace(
        name="", processors=1, compute_capability=90, kernels=[], layer_kernels=["hopper_token"]
    )
    monkeypatch.setattr(_devices, "info", lambda _: hopper)
    cli_options.check_kernel("--kernel", "hopper_token", cpu)
    assert main(["info"]) == 0
    assert "hopper_token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("driver", "built", "torch_cuda", "torch_sees", "cause"),
    [
        (
            (12040, 0),
            "13.0",
            "12.8",
            True,
            "for CUDA 12.4, and this build of evenmoe needs .* 13.0",
        ),
        ((12040, 0), "13.0", "13.0", False, "driver is for CUDA 12.4"),
        ((13000, 803), "13.0", "13.0", False, "cuInit returns 803"),
        ((13000, 0), "", "13.0", True, "evenmoe was built without CUDA"),
        ((13000, 0), "13.0", None, False, "PyTorch .* cannot use it"),
        ((12040, 100), "13.0", "13.0", False, None),
    ],
)
def test_the_cpu_is_not_taken_unasked_beside_an_unusable_gpu(
    monkeypatch, capsys, driver, built, torch_cuda, torch_sees, cause
):
    monkeypatch.setattr(_devices, "_driver", lambda: driver)
    monkeypatch.setattr(_core, "cuda_version", built)
    monkeypatch.setattr(_core, "cuda_device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_sees)
    monkeypatch.setenv("COLUMNS", "200")
    assert cli_options.device("cpu").type == "cpu"
    if cause is None:
        assert cli_options.device("best").type == "cpu"
        return
    for command in (["run"], ["bench"], ["run", "--device", "cuda"]):
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert re.search(f"{cause}.* pass --device cpu", capsys.readouterr().err)
    assert main(["info"]) == 0
    assert re.search(cause, capsys.readouterr().out)


def test_the_check_across_ranks_allows_the_ranks_rounding_and_no_more_on_the_cpu():
    """Two picks of the first token nearly cancel, from different ranks."""
    arguments = problem(ids=torch.tensor([[0, 1, 2, 3]] * 64))
    for name, sign in (("gate_up", 1), ("down", -1)):
        arguments[name][2] = sign * arguments[name][0]
    ids, weights = arguments["ids"], arguments["weights"]
    weights[0, ::2] = 8
    sums = [reference.experts(**arguments | {"ids": ids.where(ids // 2 == r, -1)}) for r in (0, 1)]
    y = sum(each.bfloat16().double() for each in sums).bfloat16()
    limit, expected = (
        reference.TOLERANCE[torch.bfloat16],
        reference.ExpectedAcrossRanks(**arguments),
    )
    assert reference.deviation(y, sum(sums)).max > limit.max
    assert expected.deviation(y).within(limit)
    assert expected.deviation(y).max <= torch.finfo(torch.bfloat16).eps / 2  # The last rounding.
    assert not expected.deviation(1.005 * y.double()).within(limit)
    for fault in (0.1, torch.nan, torch.inf):
        wrong = y.clone()
        wrong[5, 7] += fault
        assert expected.deviation(wrong).max > limit.max


def test_flags_cannot_be_abbreviated(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--tok", "9"])
    assert "unrecognized arguments: --tok" in capsys.readouterr().err


def test_run_with_a_shape(device, capsys):
    assert main(["run", "--shape", SHAPE, "--tokens", "9", "--device", device.type]) == 0
    printed = capsys.readouterr().out
    assert "H=64, I=32, E=8, K=2" in printed
    assert "ok: error" in printed


@pytest.mark.parametrize("format", cli_options.FORMATS[1:])
def test_run_with_a_format(device, format, capsys):
    assert main(["run", "--shape", SHAPE, "--format", format, "--device", device.type]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["weights"].startswith(format)
    in_fp8 = format in ("fp8", "fp8_block", "fp8_row", "fp8_channel")
    assert lines["weights"].endswith("fp8 activations") == in_fp8
    assert lines["check"].startswith("ok")


def test_run_with_a_checkpoint(tmp_path, capsys):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    command = ["run", "--model", str(tmp_path), "--device", "cpu"]
    assert main([*command, "--layer", "1"]) == 0
    assert "H=64, I=24, E=16, K=4, torch.float32" in capsys.readouterr().out
    assert main(command) == 2
    assert "which is dense" in capsys.readouterr().err


def test_run_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(
        "evenmoe._tools.cli.run.experts", lambda *a, **k: 1.1 * evenmoe.experts(*a, **k)
    )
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
        ("--gpus", "0"),
    ],
    ids=str,
)
def test_bad_options(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *option])
    assert f"{option[0]}: expected" in capsys.readouterr().err


@pytest.mark.parametrize("target", [0.2, 1, 10, 20])
def test_routings_reach_their_skew(device, target):
    routing = skew.Router(8, 1024, 96, 4, device).find(target)
    loads = routing.ids.flatten().bincount(minlength=96).double()
    assert float(loads.max() / loads.mean() - 1) == pytest.approx(target, rel=0.02, abs=0.005)
    assert routing.ids.sort().values.diff().all()  # No token picks an expert twice.


@pytest.mark.parametrize("balance", ["exact", "off"])
def test_run_across_ranks_shows_the_rows(device, balance, capsys):
    options = ["--ranks", "4", "--skew", "2", "--balance", balance, "--device", device.type]
    assert main(["run", "--shape", SHAPE, "--tokens", "50", "--gpus", "all", *options]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    before, after = ([int(n) for n in lines[key].split()[:4]] for key in ("before", "after"))
    assert sum(before) == 400 < 4 * max(before)
    assert after == ([100] * 4 if balance == "exact" else before)
    assert lines["check"].startswith("ok")


@pytest.mark.parametrize(("format", "transport"), [("mxfp4", "auto"), ("fp8_block", "collective")])
def test_run_across_ranks_takes_formats_and_transports(format, transport, capsys):
    options = ["--ranks", "2", "--format", format, "--transport", transport, "--device", "cpu"]
    assert main(["run", "--shape", SHAPE, "--tokens", "20", *options]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["weights"].startswith(format)
    assert lines["check"].startswith("ok")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"run --shape {SHAPE} --ranks 3", "--ranks to divide the 8 experts, got 3"),
        (f"run --shape {SHAPE} --skew 1", "--ranks to be given with --skew"),
        (f"run --shape {SHAPE} --gpus 2", "--ranks to be given with --gpus"),
        (f"run --shape {SHAPE} --balance off", "--ranks to be given with --balance"),
        (f"run --shape {SHAPE} --transport collective", "--ranks to be given with --transport"),
        (f"run --shape {SHAPE} --ranks 2 --gpus 2", "at most 1 with --device cpu, got 2"),
        ("bench --gpus 2", "--gpus belongs to --suite ep"),
        ("bench --suite shuffle --formats mxfp4", "belong to --suite layer"),
        ("bench --backward --formats mxfp4", "no quantised --formats with --backward"),
        ("bench --suite ep --ranks 1", "--ranks to be at least 2"),
        ("bench --suite ep --owner 8", "--owner to be from 0 to 7"),
        ("bench --suite ep --tokens 1 2", "--tokens to have one value"),
        ("bench --suite ep --link-gbps 40", "--parts overlap on a GPU with --link-gbps"),
        ("bench --suite ep --plot a.png", "no --plot with --suite ep"),
        ("bench --backward --activations fp8", "no --activations fp8 with --backward"),
        ("bench --backward --contenders sonicmoe vllm", "but sonicmoe with --backward, got vllm"),
        ("bench --suite align --bitwise-invariance", "belong to --suite layer"),
        ("bench --suite model --skew 2", "belong to --suite layer"),
        ("bench --suite host --backward", "--backward belongs to --suite layer"),
    ],
)
def test_bad_options_for_cpu_ranks(command, message, capsys):
    assert main([*command.split(), "--device", "cpu"]) == 2
    assert message in capsys.readouterr().err


def test_ranks_are_dealt_over_gpus_that_the_cpu_pretends(monkeypatch):
    gpus = [torch.device("cuda", index) for index in range(4)]
    monkeypatch.setattr(_devices, "available", lambda: [torch.device("cpu"), *gpus])

    def deal(first, count, ranks):
        arguments = argparse.Namespace(device=gpus[first], gpus=count, ranks=ranks)
        return cli_options.rank_devices(arguments)

    for arguments, indices, neighbours, note in [
        ((2, 1, 3), [2, 2, 2], [1, 2, 0], "share one GPU"),
        ((0, 2, 3), [0, 1, 0], [1, 2, 1], "share 2 GPUs"),
        ((1, "all", 3), [1, 2, 3], [1, 2, 0], "each of the 3 ranks has a GPU"),
        ((0, "all", 2), [0, 1], [1, 0], "each of the 2 ranks has a GPU"),
    ]:
        devices = deal(*arguments)
        assert [device.index for device in devices] == indices
        assert link.neighbours(devices) == neighbours
        assert note in link.describe(devices)
    with pytest.raises(ValueError, match="--gpus to be at most 3 with --device cuda:1, got 4"):
        deal(1, 4, 8)
    with pytest.raises(ValueError, match="--gpus to be at most --ranks, 2, got 3"):
        deal(0, 3, 2)


def bench_ranks(device, folder, options):
    path = folder / "ep.json"
    common = f"--shapes {SHAPE} --tokens 40 --ranks 4 --maxvio 0.5 2 --seconds 0.001 --rounds 1"
    arguments = f"bench --suite ep {common} --timeout 20 --device {device} {options}".split()
    status = main([*arguments, "--json", str(path)])
    document = json.loads(path.read_text())
    return status, {record["name"]: record for record in document["results"]}, document["summary"]


def test_the_ep_suite_checks_every_part(device, tmp_path, capsys):
    status, results, summary = bench_ranks(device.type, tmp_path, "--owner 2 --gpus all")
    assert status == 0
    assert {record["part"] for record in results.values()} == set(ep_suite.PARTS)
    assert {"worst_auto_over_best", "least_share_of_copy", "slowest_plan_us"} < summary.keys()
    assert ("not NVLink" in capsys.readouterr().out) == (len(set(dealt(device, 4))) == 1)

    exact, auto, off = (results[f"layer, {mode}, maxvio 2"] for mode in ("exact", "auto", "off"))
    assert exact["rows"] == [80] * 4 != off["rows"]
    assert exact["memory_unchanged"]
    assert off["alone_us"] > 0
    assert "alone_us" not in exact
    assert auto["copy_cost"] == results["rates"]["copy_cost"]
    # Three ranks take one expert each, and rank 2 has two.
    expert = 3 * 64 * 32
    moved = {name: record.get("bytes_read_and_written") for name, record in results.items()}
    assert moved["prefetch, bf16, push"] == [0, 0, (2 + 3) * 2 * expert, 0]
    assert moved["reduce"] == [4 * expert, 4 * expert, (3 + 2 * 2) * 4 * expert, 4 * expert]
    # Combine touches every pick's row and every token's, and a sum for every repeated row.
    assert 4 * (80 + 40) < sum(moved["combine, maxvio 2"]) / (2 * 64) <= 4 * (80 + 40 + 80)


def test_the_ep_suite_times_the_layer_with_and_without_overlap(device, tmp_path):
    options = "--parts overlap --balance exact" + " --link-gbps 5" * (device.type == "cuda")
    status, results, _ = bench_ranks(device.type, tmp_path, options)
    assert status == 0
    assert results["both passes, exact, maxvio 2, overlap off"]["alone_us"] > 0
    assert sum("emulated" in name for name in results) == 8 * (device.type == "cuda")


def test_a_failing_cpu_part_does_not_lose_the_others(monkeypatch, tmp_path):
    def broken(setting):
        raise RuntimeError("no such link")

    monkeypatch.setitem(ep_suite.PARTS, "plan", broken)
    monkeypatch.setattr(ep_layer, "experts", lambda *a, **k: 1.1 * evenmoe.experts(*a, **k))
    status, results, _ = bench_ranks("cpu", tmp_path, "--parts plan layer reduce --balance exact")
    assert status == 1
    assert [record["status"] for record in results.values()] == ["failed", "wrong", "wrong", "ok"]
    assert results["plan"]["note"] == "RuntimeError: no such link"


@pytest.mark.own_processes
def test_the_example_runs_under_torchrun(device):
    example = Path(__file__).parents[3] / "examples" / "expert_parallel.py"
    launcher = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    printed = subprocess.check_output(
        [sys.executable, *launcher.split(), *meeting.split(), example, "--device", device.type],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=120,
    )
    lines = re.findall(r"rank (\d): (\d+) rows before balancing, (\d+) after", printed)
    ranks, before, after = zip(*sorted(lines), strict=True)
    assert ranks == ("0", "1")
    assert int(before[0]) > int(after[0]) == int(after[1]) > int(before[1])
