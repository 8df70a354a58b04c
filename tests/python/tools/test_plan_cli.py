"""`evenmoe plan`, as a user runs it."""

import json
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import safetensors.torch
import torch

from evenmoe._tools.cli import main

SKEW = "--shape 7168,2048,16,2 --skew 2 --steps 2"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")


def plan(line, *more):
    assert main(["plan", *more, *line.split()]) == 0
    return json.loads(Path("evenmoe-plan.json").read_text())["clusters"]


def test_the_table_the_json_and_the_plot(capsys):
    clusters = plan(f"{SKEW} --ranks 1 8 16 --tokens 512")
    printed = capsys.readouterr().out
    assert [(c["nodes"], c["copy_cost"]) for c in clusters] == [(1, 1667), (1, 1667), (2, 12000)]
    for cluster in clusters:
        for step in cluster["steps"]:
            assert step["exact"]["rows"] == [1024] * cluster["ranks"]
            assert sum(step["off"]["rows"]) == sum(step["auto"]["rows"]) == 1024 * cluster["ranks"]
            assert not any(step["off"]["copied_experts"])
        for balance in ("off", "exact", "auto"):
            times = [step[balance]["figures"]["seconds"] for step in cluster["steps"]]
            assert cluster[balance]["figures"]["seconds"] == pytest.approx(sum(times) / 2)
            assert f"{sum(times) / 2 * 1e3:,.3f}" in printed
    assert matplotlib.image.imread("evenmoe-plan.png").std() > 0.1


@pytest.mark.parametrize(
    ("options", "verdict", "words"),
    [
        ("", "pays", "Balancing pays"),
        ("--skew 0", "tie", "little difference"),
        ("--ranks-per-node 4 --tokens 512", "loses", "does not pay"),
    ],
)
def test_the_verdict_follows_the_skew_and_the_links(options, verdict, words, capsys):
    (cluster,) = plan(f"{SKEW} {options}")
    assert cluster["verdict"] == verdict
    assert words in capsys.readouterr().out


def test_256_ranks_and_1024_experts(capsys):
    (cluster,) = plan("--shape 7168,2048,1024,8 --skew 5 --ranks 256 --steps 1")
    assert cluster["maxvio"] == pytest.approx(5, rel=0.02)
    assert cluster["steps"][0]["exact"]["rows"] == [4096 * 8] * 256
    assert "A Buffer refuses off at this size" in capsys.readouterr().out


def test_names_are_plain_text(capsys):
    names = ["[bold]x[/red]", ":smile:", "\x1b[2Jy"]
    layers = {name: torch.randint(8, (64, 2)) for name in names}
    path = "$\\nosuch$ [i].safetensors"
    safetensors.torch.save_file(layers, path, {"evenmoe.shape": "64,32,8,2"})
    (cluster,) = plan("--ranks 4 --plot out/plot.svg", path)
    printed = capsys.readouterr().out
    assert all(text in printed for text in (*names[:2], "\\x1b[2Jy", path, "H=64, I=32"))
    assert "\x1b" not in printed
    assert path in Path("out/plot.svg").read_text()
    for step in cluster["steps"]:
        assert step["off"]["rows"] == (layers[step["layer"]].flatten() // 2).bincount().tolist()
    (cluster,) = plan(f"--layers {names[0]} :*", path)
    assert {layer["layer"] for layer in cluster["layers"]} == set(names[:2])


def test_a_trace_as_vllm_records_it(capsys):
    ids = np.tile(np.arange(8).reshape(4, 2), (64, 1, 1))
    np.save("t.npy", ids)
    lines = [f"{layer},{a},{b}" for token in ids for layer, (a, b) in enumerate(token)]
    for name in ("moe_layer", "block"):
        Path(f"{name}.csv").write_text("\n".join([f"{name},expert_0,expert_1", *lines]))
    shape = ["--shape", "64,32,8,2", "--ranks", "4"]
    for file, flag in (("t.npy", "--axes tokens,layers,k"), ("block.csv", "--layer-column block")):
        assert main(["plan", file, *shape]) == 2
        assert flag.split()[0] in capsys.readouterr().err
        assert plan(flag, file, *shape)[0]["maxvio"] == 3
    assert plan("", "moe_layer.csv", *shape)[0]["maxvio"] == 3


def test_a_layer_without_picks_has_no_verdict(capsys):
    Path("t.csv").write_text("layer,a,b\ndense,-1,-1\nsparse,1,7\n")
    assert main(["plan", "t.csv", "--shape", "8,8,8,2", "--layers", "dense"]) == 2
    assert "only negative ids" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--skew 1", "expected --shape"),
        ("t.csv", "expected --shape"),
        ("absent.csv --shape qwen", "no such file"),
        ("t.csv --shape 8,8,8,2 --layers 1", "match layers such as '0'"),
        ("t.csv --shape 8,8,8,2 --json ./t.csv", "different files"),
        ("t.csv --shape 8,8,8,2 --axes tokens,k", "an array, since --axes is given"),
        ("t.csv --shape 8,8,8,2 --layer-column x", "one column 'x', as --layer-column says"),
        (f"{SKEW} --layer-column 1", "a trace to be given with --layer-column"),
        (f"{SKEW} --layers 1", "a trace to be given"),
        (f"{SKEW} --ranks 8 3", "divide the 16 experts"),
        (f"{SKEW} --ranks 512", "from 1 to 256"),
        (f"{SKEW} --skew 7.5", "at most E / K - 1 = 7"),
        (f"{SKEW} --tokens {10**12}", "at most 268,435,456 picks"),
        (f"{SKEW} --steps {10**9}", "--steps to be from 1 to 1,024"),
        (f"{SKEW} --copy-cost -1", "--copy-cost"),
        (f"{SKEW} --shape 8,8,32768,2", "E to be from 1 to 32,767"),
        (f"{SKEW} --shape 8,8,64,33", "K across ranks to be from 1 to 32"),
        (f"{SKEW} --plot plot.doc", "--plot to end in"),
        (f"{SKEW} --json .", "got a folder"),
        (f"{SKEW} --json t.csv/plan.json", "--json to lie in a folder, got the file"),
        (". --shape qwen", "a regular file, got a folder"),
    ],
)
def test_refusals_come_before_any_output(line, message, capsys):
    Path("t.csv").write_text("1,7\n")
    assert main(["plan", *line.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.parametrize(
    "line",
    [
        "--shape qwen",
        "t.npy --axes layers,k",
        f"t.csv {SKEW}",
        f"{SKEW} --inter-node 0",
        f"{SKEW} --tflops nan",
    ],
)
def test_bad_options_get_the_usage(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *line.split()])
    assert "usage: evenmoe plan" in capsys.readouterr().err
