"""The C++ folders' dependencies point down, as docs/architecture.md lists them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the top. The two backends share a level, so neither may include the other.
LEVELS = {"layer": 0, "ep": 1, "comm": 2, "ops": 3, "cuda": 4, "cpu": 4, "core": 5}
FRAMEWORKS = re.compile(r"(ATen|c10|torch|nanobind|pybind11|dlpack)/|Python\.h")


def includes(folder):
    """Each #include under a folder, as (file, opening mark, header)."""
    found = [
        (path.relative_to(ROOT).as_posix(), mark, header)
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cpp", ".hpp", ".cu", ".cuh")
        for mark, header in re.findall(
            r'(?m)^#\s*include\s*([<"])([^>"]+)', path.read_text("utf-8")
        )
    ]
    assert found
    return found


@pytest.mark.parametrize("folder", sorted(p.name for p in (ROOT / "src").iterdir() if p.is_dir()))
def test_a_folder_includes_only_those_below_it(folder):
    below = [name for name, level in LEVELS.items() if level > LEVELS[folder]]
    allowed = tuple(f"{name}/" for name in (folder, *below, "evenmoe"))
    assert not [
        (file, header)
        for file, mark, header in includes(f"src/{folder}")
        if FRAMEWORKS.match(header) or (mark == '"' and not header.startswith(allowed))
    ]


def test_public_headers_include_only_each_other_and_the_standard_library():
    assert not [
        (file, header)
        for file, mark, header in includes("include")
        if not re.fullmatch(r"evenmoe/\w+\.hpp" if mark == '"' else r"[a-z_]+", header)
    ]
