"""Runs the routed experts of torchtitan's models on evenmoe, through ``EvenMoeTransform``."""

import torchtitan as _host

from evenmoe._torch import publish as _publish
from evenmoe._torch import require_release as _require_release

_require_release(__name__, "torchtitan", _host.__version__, "0.4")

from evenmoe.torchtitan._transform import EvenMoeTransform  # noqa: E402

__all__ = ["EvenMoeTransform"]

_publish.publish_classes(__name__)
