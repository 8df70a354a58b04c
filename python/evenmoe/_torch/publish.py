"""Keeps private modules out of pickles, so that they are free to move.

pickle names a class or a function by its ``__module__``, which is therefore made the public one.
``inspect`` looks for a class's source there too, so it is told the true file, as torch.package
tells it of its own classes.
"""

import inspect
import sys
from pathlib import Path
from typing import Any

_files: dict[int, str] = {}  # By id, since not all that is inspected can be hashed.
_getfile = inspect.getfile


def _true_file(object: Any) -> str:
    return _files.get(id(object)) or _getfile(object)


inspect.getfile = _true_file


def publish_classes(*modules: str) -> None:
    """What these modules and their public submodules import of ours takes its name from there."""
    for module in modules:
        for name, value in vars(sys.modules[module]).items():
            if inspect.ismodule(value) and value.__name__ == f"{module}.{name}" and name[0] != "_":
                publish_classes(value.__name__)
            is_function = inspect.isfunction(value) and not name.startswith("_")
            home = value.__module__ if isinstance(value, type) or is_function else ""
            if home.startswith("evenmoe.") and "._" in home:
                line = None if is_function else _note_source(value)
                value.__module__, value.__qualname__ = module, name
                if line is not None:  # Python 3.13 needs it, and drops it along with __module__.
                    value.__firstlineno__ = line


def _note_source(kind: type) -> int | None:
    """Returns its first line. A compiled class has its stub for a source."""
    file, line = Path(_getfile(kind)), vars(kind).get("__firstlineno__")
    if file.suffix == ".so":
        for stub in (*file.parent.glob("_core/*.pyi"), *file.parent.glob("_core.pyi")):
            above, found, _ = stub.read_text("utf-8").partition(f"\nclass {kind.__name__}(")
            if found:
                file, line = stub, above.count("\n") + 2
    _files[id(kind)] = str(file)
    return line
