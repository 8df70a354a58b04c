"""The benchmark's suites for one device. No time is asserted."""

import argparse
import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

import evenmoe
from evenmoe._tools import reference
from evenmoe._tools.bench import contenders, floor, grouped_mm, recorded, workload
from evenmoe._tools.bench.peers import humming, padding
from evenmoe._tools.bench.suite import BEST_PEER, Result, best_form, with_best_peer
from evenmoe._tools.cli import bench as cli_bench
from evenmoe._tools.cli import main
from evenmoe._torch import devices
from support.models import rms

SHAPE = "64,32,8,2"


def bench(device, folder, *options):
    path = folder / "results.json"
    grid = f"--shapes {SHAPE} --tokens 1 40 --seconds 0.003 --device {device}".split()
    status = main(["bench", *grid, "--json", str(path), *options])
    return status, json.loads(path.read_text())


@pytest.fixture
def known_rates(monkeypatch):
    monkeypatch.setattr(floor, "measure", lambda *_: floor.Rates(flops=1e9, bytes=1e9))


def statuses(document, name):
    return [cell["results"][name]["status"] for cell in document["cells"]]


def cpu_peer(builder, **traits):
    return contenders.Peer(contenders.one_form(builder), "torch", "cpu", **traits)


def lazy(matrices):
    return lambda x, ids, weights: x


def test_bench_writes_a_table_json_and_a_plot(device, tmp_path, capsys):
    kernel = devices.info(device).kernels[0]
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
def test_a_cell_that_does_not_fit_is_skipped(monkeypatch, tmp_path, capsys):
    def first_too_large(row, tokens, *others):
        if tokens < 40:
            raise torch.OutOfMemoryError
        return random_batches(row, tokens, *others)

    random_batches = workload.random_batches
    monkeypatch.setattr(workload, "random_batches", first_too_large)
    status, document = bench("cpu", tmp_path, "--contenders", "hf_eager")
    assert status == 0
    assert statuses(document, "evenmoe") == statuses(document, "hf_eager") == ["skipped", "ok"]
    assert "too large for this GPU" in capsys.readouterr().out


@pytest.mark.usefixtures("known_rates")
def test_a_peer_that_fails_or_errs_does_not_end_the_run(monkeypatch, tmp_path, capsys):
    def broken(matrices):
        raise ImportError("no such kernel")

    monkeypatch.setitem(contenders.PEERS, "broken", cpu_peer(broken))
    monkeypatch.setitem(contenders.PEERS, "lazy", cpu_peer(lazy))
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


@pytest.mark.usefixtures("known_rates")
def test_bench_times_quantized_weights(device, tmp_path, capsys):
    kernel = devices.info(device).kernels[0]
    options = "--formats", "mxfp4", "fp8_block", "--kernels", "auto", kernel
    status, document = bench(device.type, tmp_path, *options, "--contenders", "grouped_mm")
    assert (status, statuses(document, "evenmoe")) == (0, ["ok"] * 4)
    assert statuses(document, "grouped_mm") == ["skipped"] * 4
    means = document["geometric_mean_by_format"]
    assert [list(means[name]) for name in ("mxfp4", "fp8_block")] == [[f"evenmoe {kernel}"]] * 2
    values = 8 * 3 * 64 * 32
    packed = [cell["details"]["packed_bytes"] for cell in document["cells"][::2]]
    assert packed == [values // 2 + values // 32, values + 8 * 2 * 4]
    assert re.search(f"fp8_block {SHAPE}: .* 0.00% over the packed size", capsys.readouterr().out)


@pytest.mark.usefixtures("known_rates")
def test_bench_fails_if_quantized_activations_are_wrong(monkeypatch, tmp_path):
    monkeypatch.setattr(contenders, "experts", lambda *a, **k: 1.1 * evenmoe.experts(*a, **k))
    assert bench("cpu", tmp_path, "--formats", "fp8_block", "--contenders")[0] == 1


@pytest.mark.usefixtures("known_rates")
def test_bench_chooses_activations_and_invariance(device, monkeypatch, tmp_path):
    seen = set()

    def spy(*inputs, **named):
        seen.add((named["down"].format, named["quantize_activations"], named["bitwise_invariance"]))
        return evenmoe.experts(*inputs, **named)

    monkeypatch.setattr(contenders, "experts", spy)
    monkeypatch.setattr(floor, "with_fp8", lambda rates, *_: rates)
    options = "--formats int4 fp8_channel --activations plain fp8 --bitwise-invariance --contenders"
    status, document = bench(device.type, tmp_path, *options.split())
    assert (status, statuses(document, "evenmoe invariant")) == (0, ["ok"] * 8)
    assert seen == set(product(["int4", "fp8_channel"], [False, True], [False, True]))
    kinds = ["int4", "int4 x fp8", "fp8_channel x plain", "fp8_channel"]
    assert list(document["geometric_mean_by_format"]) == kinds


def test_a_gpu_takes_the_importable_peers_that_suit(monkeypatch):
    def chosen(format, activations=None, backward=False):
        row = workload.Row(format, workload.SHAPES["qwen"], activations=activations)
        return contenders.installed(torch.device("cuda"), [row], backward)

    monkeypatch.setattr(contenders, "find_spec", lambda package: True)
    assert chosen("bf16") == ["grouped_mm", "vllm", "triton_kernels", "sonicmoe"]
    assert chosen("bf16", backward=True) == ["sonicmoe"]
    assert chosen("mxfp4") == ["marlin", "triton_kernels", "humming"]
    assert chosen("mxfp4", "fp8") == chosen("int4", "fp8") == ["humming"]
    assert chosen("nvfp4") == chosen("int4") == ["marlin", "humming"]
    assert chosen("fp8_block", "plain") == ["marlin"]
    assert chosen("nvfp4", "fp8") == chosen("mxfp8") == []
    monkeypatch.setattr(contenders, "find_spec", lambda package: None)
    assert chosen("int4") == chosen("bf16", backward=True) == []


@pytest.mark.usefixtures("known_rates")
def test_each_form_of_a_peer_is_checked(monkeypatch, tmp_path):
    forms = {"lazy": lazy, "right": lambda matrices: lambda *a: evenmoe.experts(*a, *matrices)}
    monkeypatch.setitem(contenders.PEERS, "two", contenders.Peer(lambda _: forms, "torch", "cpu"))
    result = bench("cpu", tmp_path, "--contenders", "two")[1]["cells"][0]["results"]["two"]
    assert result["status"] == "ok"
    assert re.fullmatch("right: error .*; lazy wrong: error .*", result["note"])


def test_a_peers_fastest_right_form_counts():
    results = {
        "a": Result("ok", 5.0),
        "b": Result("ok", 4.0, "fine"),
        "c": Result("wrong", 1.0, "off"),
    }
    assert best_form(results) == Result("ok", 4.0, "b: fine; a: 5.0 us; c wrong: off")


@pytest.mark.usefixtures("known_rates")
@pytest.mark.parametrize("options", [[], ["--backward"]])
def test_a_peer_may_hold_its_weights_interleaved(monkeypatch, tmp_path, options):
    def build(matrices):
        gate_up = torch.cat([matrices.gate_up[:, ::2], matrices.gate_up[:, 1::2]], 1)
        return lambda *batch: evenmoe.experts(*batch, gate_up, matrices.down)

    monkeypatch.setitem(contenders.PEERS, "woven", cpu_peer(build, trains=True, interleaves=True))
    monkeypatch.setitem(contenders.PEERS, "unwoven", cpu_peer(build, trains=True))
    _, document = bench("cpu", tmp_path, *options, "--contenders", "woven", "unwoven")
    assert statuses(document, "woven") == ["ok", "ok"]
    assert statuses(document, "unwoven") == ["wrong", "wrong"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.bfloat16])
def test_padding_for_humming_repeats_the_edges(device, dtype):
    stack = torch.tensor([[[1, 2], [3, 4]]], device=device).to(dtype)
    padded = humming._padded(stack, 3, 4)
    assert padded.dtype == dtype
    assert padded.float().tolist() == [[[1, 2, 2, 2], [3, 4, 4, 4], [3, 4, 4, 4]]]


def test_every_cell_of_a_gpus_default_grid_has_a_recorded_peer():
    unset = dict.fromkeys(["formats", "shapes", "backward", "skew", "suite", "activations"])
    arguments = argparse.Namespace(device=torch.device("cuda"), dtype=torch.bfloat16, **unset)
    cells = [(row, t) for row in cli_bench._rows(arguments) for t in cli_bench._GRIDS["cuda"][1]]
    assert len(cells) == 50
    assert all(recorded.forward(*cell).valid_us for cell in cells)
    assert not recorded.forward(cells[0][0], 2).valid_us
    assert not recorded.forward(cells[0][0]._replace(maxvio=1.0), 1).valid_us
    assert not recorded.forward(cells[-1][0]._replace(activations="plain"), 1).valid_us
    assert all(recorded.backward(row, 16384).valid_us for row, _ in cells[:20])


@pytest.mark.usefixtures("known_rates")
def test_recorded_peers_are_shown_only_on_their_card(monkeypatch, tmp_path):
    assert recorded.NAME not in bench("cpu", tmp_path, "--contenders")[1]["cells"][0]["results"]
    monkeypatch.setattr(recorded, "applies", lambda device: True)
    monkeypatch.setattr(recorded, "_table", lambda: {("bf16", 64, 32, 8, 2, 40): Result("ok", 9.0)})
    _, document = bench("cpu", tmp_path, "--contenders")
    assert statuses(document, recorded.NAME) == ["skipped", "ok"]
    ratio = 9.0 / document["cells"][1]["results"]["evenmoe"]["us"]
    assert document["geometric_mean_by_format"]["bf16"][recorded.NAME] == pytest.approx(ratio)


def test_the_shuffle_suite(device, tmp_path):
    status, document = bench(device.type, tmp_path, "--suite", "shuffle")
    assert (status, statuses(document, "evenmoe")) == (0, ["ok"] * 4)


@pytest.mark.usefixtures("known_rates")
def test_bench_times_the_backward_pass(device, tmp_path):
    status, document = bench(device.type, tmp_path, "--backward")
    assert (status, statuses(document, "evenmoe")) == (0, ["ok", "ok"])
    assert set(document["cells"][1]["results"]) <= {"evenmoe", recorded.NAME, BEST_PEER}
    assert document["cells"][1]["floor_us"] == pytest.approx(3 * 2 * 40 * 2 * 3 * 64 * 32 / 1e3)


@pytest.mark.usefixtures("known_rates")
def test_bench_fails_if_a_backward_pass_is_wrong(monkeypatch, tmp_path):
    def doubled(*inputs, down, right=contenders.experts, **options):
        return right(*inputs, down=2 * down - down.detach(), **options)

    monkeypatch.setattr(contenders, "experts", doubled)
    status, document = bench("cpu", tmp_path, "--backward", "--contenders")
    assert (status, statuses(document, "evenmoe")) == (1, ["wrong", "wrong"])


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_baseline_computes_the_layer(device, tokens):
    shape = workload.Shape("small", 64, 32, 8, 2)
    batch = workload.random_batch(shape, tokens, torch.bfloat16, device)
    matrices = workload.random_matrices(shape, torch.bfloat16, device)
    y, expected = grouped_mm.pipeline(*batch, *matrices), reference.experts(*batch, *matrices)
    assert rms(y - expected) <= torch.finfo(torch.bfloat16).eps * rms(expected)


def test_the_best_peer_is_the_fastest_that_was_right():
    results = {
        "evenmoe": Result("ok", 1.0),
        "evenmoe portable": Result("ok", 2.0),
        "hasty": Result("wrong", 3.0),
        "measured": Result("ok", 5.0),
        recorded.NAME: Result("ok", 6.0),
    }
    assert with_best_peer(results)[BEST_PEER] == Result("ok", 5.0, "measured")
    results[recorded.NAME] = Result("ok", 4.0)
    assert with_best_peer(results)[BEST_PEER] == Result("ok", 4.0, recorded.NAME)


@pytest.mark.parametrize("format", ["mxfp4", "int4", "nvfp4", "fp8_row", "fp8_block"])
def test_weights_widened_for_a_peer_compute_the_same(device, format):
    row = workload.Row(format, workload.Shape("small", 192, 64, 4, 2))
    (matrices,) = workload.random_weights(row, torch.bfloat16, device, 1)
    batch = workload.random_batch(row.shape, 9, torch.bfloat16, device)
    wide = padding.widened(matrices, 256, 128)
    assert wide.down.shape == (4, 256, 128)
    y = padding.at_width(256, lambda *inputs: reference.experts(*inputs, *wide))(*batch)
    limit = reference.tolerance(torch.bfloat16, format == "fp8_block")
    assert reference.deviation(y, reference.experts(*batch, *matrices)).within(limit)


@pytest.mark.usefixtures("known_rates")
def test_bench_skews_the_routing(device, tmp_path):
    options = "--skew", "0.5", "2.5", "--tokens", "400", "--contenders"
    status, document = bench(device.type, tmp_path, *options)
    assert (status, statuses(document, "evenmoe")) == (0, ["ok", "ok"])
    reached = [cell["details"]["maxvio"] for cell in document["cells"]]
    assert reached == pytest.approx([0.5, 2.5], abs=0.1)


def test_the_host_suite(device, tmp_path):
    status, document = bench(device.type, tmp_path, "--suite", "host")
    assert (status, statuses(document, "evenmoe")) == (0, ["ok", "ok"])
    assert list(document["cells"][0]["results"]) == ["evenmoe"]


def test_the_align_suite(device, tmp_path):
    status, document = bench(device.type, tmp_path, "--suite", "align")
    assert (status, statuses(document, "evenmoe")) == (0, ["ok", "ok"])


@pytest.mark.parametrize("spoiled", range(3))
def test_the_align_suite_checks_each_result(monkeypatch, tmp_path, spoiled):
    def align(*arguments, right=evenmoe.ops.align_block_size):
        aligned = right(*arguments)
        aligned[spoiled][0] += 1
        return aligned

    monkeypatch.setattr(evenmoe.ops, "align_block_size", align)
    status, document = bench("cpu", tmp_path, "--suite", "align")
    assert (status, statuses(document, "evenmoe")) == (1, ["wrong", "wrong"])


def test_the_model_suite(device, tmp_path):
    status, document = bench(device.type, tmp_path, "--suite", "model", "--tokens", "24")
    assert status == 0
    assert {*statuses(document, "evenmoe"), *statuses(document, "hf_grouped_mm")} == {"ok"}
    assert statuses(document, "hf_batched_mm")[:4] == ["ok", "ok", "skipped", "skipped"]
    prefill = document["cells"][2]
    rate = 24e6 / prefill["results"]["evenmoe"]["us"]
    assert prefill["details"]["tokens_per_second"]["evenmoe"] == pytest.approx(rate)


def test_the_model_suite_fails_if_evenmoe_is_wrong(monkeypatch, tmp_path):
    right = reference.experts
    monkeypatch.setattr(reference, "experts", lambda *inputs: 1.1 * right(*inputs))
    assert bench("cpu", tmp_path, "--suite", "model", "--tokens", "8")[0] == 1


@pytest.mark.usefixtures("known_rates")
def test_results_become_tables_and_a_chart(monkeypatch, tmp_path):
    times = {("bf16", 64, 32, 8, 2, 1): 1e-3, ("bf16", 64, 32, 8, 2, 40): 1e9}
    table = {key: Result("ok", us, "rival") for key, us in times.items()}
    monkeypatch.setattr(recorded, "applies", lambda device: True)
    monkeypatch.setattr(recorded, "_table", lambda: table)
    runs = "--contenders", "--contenders --skew 1", "--backward", "--suite host", "--suite align"
    documents = [bench("cpu", tmp_path / str(i), *run.split())[1] for i, run in enumerate(runs)]
    script, chart = Path(__file__).parents[3] / "benchmarks" / "tables.py", tmp_path / "chart.svg"
    files = sorted(tmp_path.glob("*/results.json"))
    command = [sys.executable, "-X", "utf8", script, *files, files[0], "--chart", chart]
    printed = subprocess.check_output(command, encoding="utf-8")

    assert printed.count("### ") == len(runs)
    lost, won, *others = re.findall(r"^\| (?!Case).*", printed, re.MULTILINE)
    assert len(others) == 2 * (len(runs) - 1)
    assert lost.endswith("(rival) | **0.00** |")
    assert won.endswith(f"| {1e9 / documents[0]['cells'][1]['results']['evenmoe']['us']:.2f} |")
    assert "More than 5% behind: 1 of 2 cells" in printed
    assert "speed-up over the best peer" in chart.read_text()
