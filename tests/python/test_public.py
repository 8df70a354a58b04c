"""What is public is kept for good, so stored/public.txt lists it. To add to it on purpose:

PYTHONPATH=python python tests/python/test_public.py > tests/python/stored/public.txt
"""

import argparse
import importlib
import inspect
import pydoc
import re
from pathlib import Path

from evenmoe._tools import cli

LISTED = Path(__file__).with_name("stored") / "public.txt"
MODULES = ("", ".ops", ".ep", ".ep.buffer", ".ep.prefetch", ".comm", ".hf")
MODULES += (".moonep", ".moonep.buffer", ".moonep.prefetch")
SPECIAL = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def members(path, kind):
    """Those that our classes define, however private the base that does."""
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "evenmoe"]
    for name in sorted({name for base in ours for name in (*vars(base), *annotated(base))}):
        if not name.startswith("_") or name in SPECIAL:
            value = getattr(kind, name, None)
            yield f"{path}.{name}{parameters(value) if inspect.isroutine(value) else ''}"


def annotated(kind):
    return inspect.get_annotations(kind)


def entries(module):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            yield path
        elif isinstance(value, type) and issubclass(value, Exception):
            yield f"{path}: {value.__base__.__name__}"
        else:
            yield path + parameters(value)
            if isinstance(value, type):
                yield from members(path, value)
    for name, value in sorted(vars(module).items()):
        if name.startswith("_") and isinstance(value, type) and value.__module__ == module.__name__:
            yield f"{module.__name__}.{name}, in pickles"


def flags(command, parser):
    """Choices have a line each, so that a new one is only an addition."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
            continue
        flag = f"{command} {' '.join(action.option_strings) or action.dest}"
        nargs = "" if action.nargs is None else f" nargs={action.nargs}"
        unset = action.default in (None, argparse.SUPPRESS)
        yield flag + nargs + ("" if unset else f" default={action.default}")
        yield from (f"{flag}={choice}" for choice in action.choices or ())


def listing():
    modules = [importlib.import_module(f"evenmoe{name}") for name in MODULES]
    lines = [line for module in modules for line in entries(module)]
    return [*lines, *flags("$ evenmoe", cli._parser())]


def test_the_public_surface_is_the_listed_one():
    listed, found = set(LISTED.read_text().splitlines()), set(listing())
    assert not listed - found, "These were removed or changed, which may break programs."
    assert not found - listed, "These are new. List them, or start their names with an underscore."


def test_public_modules_show_nothing_but_their_all():
    for module in (importlib.import_module(f"evenmoe{name}") for name in MODULES):
        shown = {name for name in vars(module) if not name.startswith("_")}
        assert shown - {"hf", "moonep"} == set(module.__all__)


def test_help_and_getsource_work_on_every_public_name():
    for module in (importlib.import_module(f"evenmoe{name}") for name in MODULES):
        assert pydoc.render_doc(module)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            assert value.__doc__, path
            summary = inspect.getdoc(value).splitlines()[0]
            assert summary in pydoc.render_doc(value, renderer=pydoc.plaintext), path
            source = inspect.getsource(value)
            assert inspect.ismodule(value) or re.search(rf"(?m)^(class|def) {name}\b", source), path


if __name__ == "__main__":
    print(*listing(), sep="\n")
