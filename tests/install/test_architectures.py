"""Which GPUs a build is for. CMake only configures here: nothing of the library is compiled."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VARIABLES = ("CMAKE_CUDA_ARCHITECTURES", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST")

SCRIPT = f"""
cmake_minimum_required(VERSION 3.25)
include("{ROOT}/cmake/architectures.cmake")
evenmoe_choose_architectures("${{requested}}" "75;80;86;89;90;100;120;103" "${{native}}")
message("[${{EVENMOE_CUBINS}}] [${{EVENMOE_PTX}}]")
"""


def cmake(*arguments, status=0, **variables):
    """Its output, on one line."""
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    done = subprocess.run(
        ["cmake", *arguments], env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def choose(tmp_path):
    script = tmp_path / "choose.cmake"
    script.write_text(SCRIPT)
    return lambda requested, native="", status=0: cmake(
        f"-Drequested={requested}", f"-Dnative={native}", "-P", script, status=status
    )


@pytest.mark.parametrize(
    ("requested", "cubins_and_ptx"),
    [
        ("80-real;90", "[80;90] [90]"),
        ("90a-real;80-virtual", "[90] [80]"),
        ("100f", "[100] [100]"),
        ("8.0;9.0a", "[80;90] []"),
        ("12.0+PTX  8.6 9.0a 9.0", "[86;90;120] [120]"),
        ("Ampere,Hopper", "[80;86;90] [86;90]"),
        ("native", "[89] []"),
    ],
)
def test_both_spellings_are_read(choose, requested, cubins_and_ptx):
    assert choose(requested, native="89-real") == cubins_and_ptx


@pytest.mark.parametrize(
    ("requested", "left_out", "cubins_and_ptx"),
    [
        ("7.0 7.5+PTX 8.0", "sm_70, sm_75", "[80] []"),
        ("all", "sm_75", "[80;86;89;90;100;103;120] [120]"),
    ],
)
def test_old_architectures_are_left_out_aloud(choose, requested, left_out, cubins_and_ptx):
    output = choose(requested)
    assert f"leaving out {left_out}, since" in output
    assert output.endswith(cubins_and_ptx)


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        ("7.5", "need sm_80 or later, and only '7.5' is asked for. Add 80 or later"),
        ("8.0 11.0", "cannot compile for sm_110. Take '11.0' out"),
        ("sm_90", "expected an architecture such as 80, .* got 'sm_90'"),
        ("native", "'native' needs a GPU, and none was found. Name one"),
    ],
)
def test_what_cannot_be_built_is_refused_with_the_cure(choose, requested, message):
    assert re.search(message, choose(requested, status=1))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_each_kernel_gets_what_is_asked(tmp_path):
    def targets(*options, **variables):
        """Those of the portable kernels and of Hopper's, and what the library is told."""
        cmake("-S", ROOT, "-B", tmp_path, "-G", "Ninja", "-DEVENMOE_MPI=OFF", *options, **variables)
        codes_of, told, stand_in = {"token": set(), "sm90": set(), "": set()}, [], False
        for entry in json.loads((tmp_path / "compile_commands.json").read_text()):
            file, command = Path(entry["file"]), entry["command"]
            if file.suffix == ".cu":
                codes = " ".join(re.findall(r",code=(\S+)", command))
                codes_of.get(file.parent.name, codes_of[""]).add(codes)
            told += re.findall(r"-DEVENMOE_((?:CUBINS|PTX)=[\d,]*)", command)
            stand_in |= file.match("sm90/absent.cpp")
        token, hopper, portable = codes_of.values()
        assert stand_in == (not hopper)
        # The token kernel sizes its ring by the suffix, and the host by whether Hopper's are built.
        assert token == {codes.replace("sm_90", "sm_90a") for codes in portable}
        return portable, hopper, told

    forget = "-UCMAKE_CUDA_ARCHITECTURES"
    ampere = ({"sm_80 compute_80"}, set(), ["CUBINS=80", "PTX=80"])
    assert targets(CUDAARCHS="35;80", TORCH_CUDA_ARCH_LIST="9.0") == ampere
    assert targets() == ampere
    assert targets(forget, TORCH_CUDA_ARCH_LIST="8.6 9.0a") == (
        {"sm_86 sm_90"},
        {"sm_90a"},
        ["CUBINS=86,90", "PTX="],
    )
    assert targets("-DCMAKE_CUDA_ARCHITECTURES=80", TORCH_CUDA_ARCH_LIST="9.0") == ampere
    assert targets(forget) == ({"sm_80 sm_90 compute_90"}, {"sm_90a"}, ["CUBINS=80,90", "PTX=90"])
