"""Stands where the compiled core is missing. Python prefers the extension module to this file."""

raise ImportError("evenmoe's core is not compiled: run `pip install .`, or `make` in a checkout")
