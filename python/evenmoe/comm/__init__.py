"""Teams of ranks, and collectives among them."""

from evenmoe.comm._communicator import Communicator, Work
from evenmoe.comm._descriptors import Collective, DeviceMesh, PointToPoint
from evenmoe.comm._teams import Team, run_threads

__all__ = [
    "Collective",
    "Communicator",
    "DeviceMesh",
    "PointToPoint",
    "Team",
    "Work",
    "run_threads",
]
