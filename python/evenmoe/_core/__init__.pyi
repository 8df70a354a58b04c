"""The C++ core. Arguments are positional; python/binding mirrors include/evenmoe."""

from evenmoe._core.align import *
from evenmoe._core.collectives import *
from evenmoe._core.comm import *
from evenmoe._core.ep import *
from evenmoe._core.formats import *
from evenmoe._core.layer import *
from evenmoe._core.matmul import *
from evenmoe._core.planner import *
from evenmoe._core.router import *
from evenmoe._core.routing_tables import *
from evenmoe._core.shuffles import *

version: str
cuda_version: str

class InapplicableError(RuntimeError):
    """A forced kernel cannot run these tensors, or on this device."""

class PeerTimeoutError(RuntimeError):
    """Another rank did not arrive in time, or has gone."""

class DeviceInfo:
    name: str
    processors: int
    compute_capability: int
    kernels: list[str]

def device_info(type: str, index: int, /) -> DeviceInfo: ...
def cuda_device_count() -> int: ...
