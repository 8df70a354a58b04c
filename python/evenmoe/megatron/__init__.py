"""Runs the routed experts of Megatron-Core's models on evenmoe, through ``parallelize``."""

import megatron.core as _host

from evenmoe._torch import publish as _publish
from evenmoe._torch import require_release as _require_release

_require_release(__name__, "Megatron-Core", _host.__version__, "0.21")

from evenmoe.megatron._parallel import parallelize  # noqa: E402

__all__ = ["parallelize"]

_publish.publish_classes(__name__)
