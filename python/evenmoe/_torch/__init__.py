"""The link with PyTorch: op registration, DLPack and streams. Hosts and tools may use these."""

from evenmoe._torch import devices, limits, publish
from evenmoe._torch.argument_types import check_precision
from evenmoe._torch.library import check_type, error_message
from evenmoe._torch.releases import require_release

__all__ = [
    "check_precision",
    "check_type",
    "devices",
    "error_message",
    "limits",
    "publish",
    "require_release",
]
