import re
from pathlib import Path

import evenmoe

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"


def test_the_manuals_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert names["y"].shape == (16, 256)


def test_everything_public_is_in_the_manual():
    public = {name for name in vars(evenmoe) if not name.startswith("_")} - {"hf"}
    assert public == set(evenmoe.__all__)
    manual = MANUAL.read_text("utf-8")
    assert [name for name in (*public, *evenmoe.ops.__all__) if name not in manual] == []
