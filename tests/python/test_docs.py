import re
from pathlib import Path

import pytest

import evenmoe

PAGES = {path.name: path.read_text("utf-8") for path in Path(__file__).parents[2].glob("docs/*.md")}
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
# These pages' examples load released checkpoints, or need a launcher.
RUNNABLE = sorted(
    name
    for name, text in PAGES.items()
    if EXAMPLE.search(text) and name not in ("models.md", "expert-parallel.md")
)


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_manuals_examples_run(page):
    names = {}
    for example in EXAMPLE.findall(PAGES[page]):
        exec(example, names)
    assert names.keys() - {"__builtins__"}
    if page == "python.md":
        assert names["y"].shape == (16, 256)


def test_everything_public_is_in_the_manual():
    public = {name for name in vars(evenmoe) if not name.startswith("_")} - {"hf"}
    assert public == set(evenmoe.__all__)
    manual = "".join(PAGES.values())
    assert [name for name in (*public, *evenmoe.ops.__all__) if name not in manual] == []
