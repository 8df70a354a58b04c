"""What the plug-ins for serving engines share. They may use the names below, and nothing else.

An engine makes a layer's parameters, cuts the checkpoint for its rank and routes the tokens. This
package takes over from there.
"""

from evenmoe._experts.routed import Router
from evenmoe._serving.checks import check_release, refusal, require
from evenmoe._serving.classes import mixed
from evenmoe._serving.exchange import Ranks
from evenmoe._serving.layer import LayerConfig, ServedLayer

__all__ = [
    "LayerConfig",
    "Ranks",
    "Router",
    "ServedLayer",
    "check_release",
    "mixed",
    "refusal",
    "require",
]
