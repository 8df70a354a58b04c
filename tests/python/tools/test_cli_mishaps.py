"""When something goes wrong around a command, it ends in a line or in silence."""

import io
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

from evenmoe._tools.cli import main

RUN = ["run", "--device", "cpu", "--shape", "8, 8, 4, 2", "--tokens", "4"]
PLAN = ["plan", "--skew", "1", "--shape", "8,8,16,2", "--tokens", "16"]
BENCH = ["bench", "--device", "cpu", "--suite", "align", "--tokens", "4"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", [RUN, PLAN, ["--version"]], ids=lambda command: command[0])
def test_a_closed_pipe(command, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe):  # Closing it flushes again.
        assert main(command) == 141
    assert not capsys.readouterr().err


def test_no_standard_output():
    with redirect_stdout(None):
        assert main(["info"]) == 0


def test_a_full_disk(capsys):
    with Path("/dev/full").open("w") as full, redirect_stdout(full):
        assert main(RUN) == 2
    assert capsys.readouterr().err == "evenmoe: cannot write the output: No space left on device\n"


def test_a_name_outside_the_terminals_encoding():
    Path("modèle.csv").write_text("1,7\n")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert main(["plan", "modèle.csv", "--shape", "8,8,8,2"]) == 0
    assert rb"mod\xe8le.csv" in terminal.buffer.getvalue()


@pytest.mark.parametrize("place", ["_tools.cli.options.device", "_tools.cli.run.experts"])
def test_an_interrupt(place, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"evenmoe.{place}", interrupt)
    assert main(RUN) == 130
    assert not capsys.readouterr().err


def test_a_lack_of_memory(monkeypatch, capsys):
    assert main([*RUN, "--shape", "1000000,1000000,1000,2"]) == 2
    assert "to fit in this machine's" in capsys.readouterr().err
    monkeypatch.setattr("evenmoe._tools.cli.run.experts", lambda *_, **__: torch.empty(2**60))
    assert main(RUN) == 2
    assert capsys.readouterr().err.startswith("evenmoe run: out of memory on the host")


def test_without_matplotlib(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for command in ([*PLAN, "--plot", "plan.png"], BENCH):
        assert main(command) == 2
        assert "pip install matplotlib" in capsys.readouterr().err
    assert not list(Path().iterdir())
    assert main(PLAN) == 0
    assert "no plot: matplotlib is not installed" in capsys.readouterr().out
    assert list(Path().iterdir()) == [Path("evenmoe-plan.json")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*RUN, "--kernel", "avx"], "--kernel to be among auto, "),
        ([*RUN, "--layer", "2"], "--model to be given with --layer"),
        ([*BENCH, "--plot", "bench.doc"], "--plot to end in"),
        ([*BENCH, "--json", "."], "--json to name a file"),
        ([*BENCH, "--json", "bench.png"], "different files"),
    ],
)
def test_a_typo_stops_a_command_before_its_work(command, message, capsys):
    assert main(command) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())
