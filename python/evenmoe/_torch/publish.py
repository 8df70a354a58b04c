"""Keeps private modules out of pickles, so that they are free to move.

pickle names a class or a function by its ``__module__``, which is therefore made the public one.
``inspect`` looks for a class's source there too, so it is told the true file, as torch.package
tells it of its own classes.
"""

import inspect
import sys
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
            is_public = not name.startswith("_")
            if isinstance(value, type) and _is_private(value):
                _rename(value, module, name)
            elif is_public and inspect.isfunction(value) and _is_private(value):
                value.__module__ = module
            elif is_public and inspect.ismodule(value) and value.__name__ == f"{module}.{name}":
                publish_classes(value.__name__)


def _is_private(value: Any) -> bool:
    return value.__module__.startswith("evenmoe.") and "._" in value.__module__


def _rename(kind: Any, module: str, name: str) -> None:
    _files[id(kind)], line = _getfile(kind), vars(kind).get("__firstlineno__")
    kind.__module__, kind.__qualname__ = module, name
    if line is not None:  # From Python 3.13 inspect needs it, and setting __module__ drops it.
        kind.__firstlineno__ = line
