"""Keeps private modules out of pickles, so that they are free to move."""

import sys


def publish_classes(*modules: str) -> None:
    """Our classes that these modules import take their names from there."""
    for module in modules:
        for name, value in vars(sys.modules[module]).items():
            home = value.__module__ if isinstance(value, type) else ""
            if home.startswith("evenmoe.") and "._" in home:
                value.__module__, value.__qualname__ = module, name
