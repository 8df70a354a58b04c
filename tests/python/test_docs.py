"""The manual: its examples run, its links lead somewhere, and its names are the code's.

A page's Python blocks run in order, in a folder where tiny models stand in for the hub's. Blocks
that start with ON_RANKS run apart from the others, on two processes.
"""

import contextlib
import inspect
import re
import shlex
import shutil
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import evenmoe
from evenmoe._tools.bench import timing
from evenmoe._tools.cli import _parse, main
from support import quantized_models
from support.models import tiny_model
from support.ranks import Pool

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Their modules and their pages' "py" blocks need the host, so tests/hosts checks those.
HOSTS = ("megatron", "sglang", "torchtitan", "vllm")
ON_RANKS = "# On each rank"
# Of an option that is given twice, the last counts.
SMALL = {
    "info": "",
    "run": "--device cpu --gpus 1 --tokens 16",
    "bench": "--device cpu --gpus 1 --tokens 16 --shapes 64,32,64,2",
    "plan": "--tokens 16 --steps 1",
}


def blocks(page, language):
    return [code for label, code in BLOCK.findall(PAGES[page]) if label == language]


def python_blocks(page, on_ranks):
    return [code for code in blocks(page, "python") if code.startswith(ON_RANKS) == on_ranks]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def shell_lines(page):
    lines = (line for code in blocks(page, "sh") for line in code.splitlines())
    return [shlex.split(line.replace("$maxvio", "1"), comments=True) for line in lines]


def commands(page):
    return [words[1:] for words in shell_lines(page) if words[:1] == ["evenmoe"]]


def execute(page, codes):
    names = {}
    for code in codes:
        blank_lines = "\n" * PAGES[page].partition(code)[0].count("\n")  # For tracebacks.
        exec(compile(blank_lines + code, ROOT / page, "exec"), names)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder is taken before a hub model of the same name."""
    folder = tmp_path_factory.mktemp("hub")
    tiny_model("olmoe").save_pretrained(folder / "allenai/OLMoE-1B-7B-0924")
    tiny_model("qwen3_moe", num_hidden_layers=4).save_pretrained(folder / "Qwen/Qwen3-30B-A3B")
    for name, kind in [("Qwen/Qwen3-30B-A3B-FP8", "qwen_bf16"), ("openai/gpt-oss-20b", "gpt_oss")]:
        shutil.copytree(quantized_models.checkpoint(kind, tmp_path_factory).folder, folder / name)
    return folder


@pytest.fixture
def folder(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(shutil.copytree(hub, tmp_path, dirs_exist_ok=True))
    return tmp_path


@pytest.mark.gpu  # They use one if there is one.
@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page, False)])
def test_the_python_examples_run(page):
    execute(page, python_blocks(page, False))


def is_installed(code):
    """A block's first line may ask for a later transformers than the oldest that is tested."""
    wanted = re.match(r".* with transformers ([\d.]+) or later", code)
    return not wanted or Version(version("transformers")) >= Version(wanted[1])


def execute_on_rank(_rank, folder):
    with contextlib.chdir(folder):
        for page in PAGES:
            execute(page, filter(is_installed, python_blocks(page, True)))


def test_the_python_examples_for_ranks_run(folder):
    with Pool(2, environment=lambda _: {"HF_HUB_OFFLINE": "1"}) as pool:
        pool.run(range(2), torch.device("cpu"), execute_on_rank, folder)
    assert len(list(folder.glob("step-1/*.distcp"))) == 2


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run_at_a_small_size(page, folder, monkeypatch, capsys):
    execute(page, [code for code in blocks(page, "python") if "record_routing" in code])
    (folder / "trace.csv").write_text("0,1,2,3,4,5,6,7\n8,9,10,11,12,13,14,15\n")
    monkeypatch.setattr(timing.Budget, "for_cell", lambda *_: timing.Budget(0, 0))
    for words in commands(page):
        _parse(words)
        if "all_to_all" in words:  # It starts processes, and has a test of its own.
            continue
        small = SMALL[words[0]].split()
        if words[0] == "run" and "--model" not in words:
            small += ["--shape", "64,32,32,2"]
        if words[0] == "bench":
            small += ["--seconds", "0.001", "--rounds", "1", "--maxvio", "1"]
        assert main([*words, *small]) == 0, (words, capsys.readouterr())


def test_the_plan_prints_what_the_manual_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(commands("docs/planning.md")[0]) == 0
    (table,) = blocks("docs/planning.md", "")
    assert " ".join(table.split()) in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", SMALL)
def test_the_manual_has_every_option_and_no_other(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    options = set(re.findall(r"^ +(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = "".join(PAGES.values())
    assert options <= set(re.findall(r"--[\w-]+", manual))
    quoted = " ".join(re.findall(rf"`evenmoe {command} ([^`]*)`", manual))
    assert set(re.findall(r"--[\w-]+", quoted)) <= options


def test_the_cpp_examples_are_parts_of_a_program_that_make_test_runs():
    program = "".join((ROOT / "examples/cpp/snippets.cpp").read_text("utf-8").split())
    examples = [code for page in PAGES for code in blocks(page, "cpp")]
    assert examples
    assert [code for code in examples if "".join(code.split()) not in program] == []


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_in_a_language_that_goes_unchecked(page):
    labels = {label for label, _ in BLOCK.findall(PAGES[page])}
    assert labels <= {
        "python",
        "sh",
        "cpp",
        "cmake",
        "",
        *(["py"] if Path(page).stem in HOSTS else []),
    }


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_targets_that_a_page_names_exist(page):
    folders = "benchmarks|cmake|docs|examples|include|python/binding|python/evenmoe|src|tests"
    paths = re.findall(rf"(?<![\w/.])(?:{folders})/[\w/-]+(?:\.\w+)?", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE))
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", PAGES[page], re.MULTILINE)) <= targets


def anchors(page):
    """As GitHub forms them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]*)\)", prose(page)):
        name, _, anchor = link.partition("#")
        path = ((ROOT / page).parent / name).resolve() if name else (ROOT / page).resolve()
        assert path.exists(), link
        if path.parent.name != "reference":  # make docs checks the anchors that it generates.
            assert not anchor or anchor in anchors(str(path.relative_to(ROOT.resolve()))), link


@pytest.mark.parametrize("index", ["README.md", "docs/index.md"])
def test_an_index_lists_every_page(index):
    folder = (ROOT / index).parent
    listed = {folder / name for name in re.findall(r"\]\(([^)#]*)", PAGES[index])}
    assert set(ROOT.glob("docs/*.md")) - listed - {ROOT / index} == set()


def test_everything_public_is_in_the_reference_with_a_docstring():
    exported = {name for name in vars(evenmoe) if not name.startswith("_")}
    assert exported - {"hf", "moonep"} == set(evenmoe.__all__)
    shown = re.findall(r"^::: (.*)", "".join(PAGES.values()), re.MULTILINE)
    shown = [module for module in shown if module.removeprefix("evenmoe.") not in HOSTS]
    public = {
        f"{module}.{name}": getattr(import_module(module), name)
        for module in shown
        for name in import_module(module).__all__
    }
    modules = {name for name, value in public.items() if inspect.ismodule(value)}
    assert set(shown) == {"evenmoe", "evenmoe.hf", "evenmoe.moonep", *modules}
    public |= {
        f"{owner}.{name}": member
        for owner, value in public.items()
        if inspect.isclass(value)
        for name, member in vars(value).items()
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
    }
    public.pop("evenmoe.MoE.extra_repr")  # PyTorch's to document.
    assert [name for name, value in public.items() if not value.__doc__] == []
