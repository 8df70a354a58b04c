"""The entry points by which serving engines find evenmoe.

An engine loads every installed plug-in in each of its processes, so this module lies outside the
package, whose import loads PyTorch and the kernels.
"""

import importlib
import os


def vllm() -> None:
    _register_if_asked("vllm")


def sglang() -> None:
    _register_if_asked("sglang")


def _register_if_asked(host: str) -> None:
    switch = f"EVENMOE_{host.upper()}"
    value = os.environ.get(switch) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"evenmoe: {switch} must be 0 or 1, got {value!r}")
    if value == "1":
        importlib.import_module(f"evenmoe.{host}").register()
