"""Runs the routed experts of Megatron-Core's models on evenmoe, through ``parallelize``."""

import megatron.core as _host

from evenmoe._torch import error_message as _error_message
from evenmoe._torch import publish as _publish

_TESTED = "0.21"

# Before the imports below, which another release may lack.
if not _host.__version__.startswith(f"{_TESTED}."):
    _rule = f"be release {_TESTED}, the only one that is tested"
    raise ImportError(_error_message(__name__, "Megatron-Core", _rule, _host.__version__))

from evenmoe.megatron._parallel import parallelize  # noqa: E402

__all__ = ["parallelize"]

_publish.publish_classes(__name__)
