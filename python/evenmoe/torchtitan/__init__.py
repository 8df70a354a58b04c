"""Runs the routed experts of torchtitan's models on evenmoe, through ``EvenMoeTransform``."""

import torchtitan as _host

from evenmoe._torch import error_message as _error_message
from evenmoe._torch import publish as _publish

_TESTED = "0.4"

# Before the imports below, which another release may lack.
if not _host.__version__.startswith(f"{_TESTED}."):
    _rule = f"be release {_TESTED}, the only one that is tested"
    raise ImportError(_error_message(__name__, "torchtitan", _rule, _host.__version__))

from evenmoe.torchtitan._transform import EvenMoeTransform  # noqa: E402

__all__ = ["EvenMoeTransform"]

_publish.publish_classes(__name__)
