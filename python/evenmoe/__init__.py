"""The Mixture-of-Experts layer for PyTorch, on NVIDIA GPUs and CPUs."""

import torch as _pytorch  # noqa: F401  Loaded first, so that the core shares its OpenMP runtime.

from evenmoe import _core, comm, ep, ops
from evenmoe._experts.call import ExpertsPlan, experts, plan_experts
from evenmoe._nn.moe import MoE
from evenmoe._nn.router import Load as _Load  # noqa: F401  For pickles.
from evenmoe._ops.activation import Activation
from evenmoe._ops.route import route
from evenmoe._quant.tensor import QuantizedTensor, quantize
from evenmoe._sharding import clip_grad_norm_
from evenmoe._torch import publish as _publish
from evenmoe._torch.errors import InapplicableError, PeerTimeoutError

__version__: str = _core.version
__all__ = [
    "Activation",
    "ExpertsPlan",
    "InapplicableError",
    "MoE",
    "PeerTimeoutError",
    "QuantizedTensor",
    "clip_grad_norm_",
    "comm",
    "ep",
    "experts",
    "ops",
    "plan_experts",
    "quantize",
    "route",
]

_publish.publish_classes(__name__, comm.__name__, ep.__name__, ops.__name__)
