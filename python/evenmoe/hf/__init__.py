"""Runs the experts of transformers models on evenmoe.

Importing this module registers "evenmoe" with transformers, for
``model.set_experts_implementation("evenmoe")`` and for
``DistributedConfig(ep_implementation="evenmoe")``.
"""

from importlib.util import find_spec as _find_spec

from evenmoe._torch import publish as _publish
from evenmoe.hf import (
    _adapters,
    _interface,
    _llama4,
    _packed,
    _quantizers,
    _stacking,
    _stacks,
    _trainer,
)
from evenmoe.hf._interface import fused_activation
from evenmoe.hf._loading import from_pretrained
from evenmoe.hf._parallel import parallelize
from evenmoe.hf._record import record_routing

__all__ = ["from_pretrained", "fused_activation", "parallelize", "record_routing"]

# A pickled model names these, so loading it also imports this module.
_Encoding, _Field, _SavedStack = _stacks.RECORDS
_Fp8Experts = _packed.Fp8Experts
_Fp8Linear = _packed.Fp8Linear
_Mxfp4Experts = _packed.Mxfp4Experts
_Llama4Experts = _llama4.Experts
_PackedExperts = _stacks.PackedExperts
_PackedLinear = _stacks.PackedLinear
_StacksQuantizer = _quantizers.StacksQuantizer
_Fp8Quantizer = _quantizers.Fp8Quantizer
_Mxfp4Quantizer = _quantizers.Mxfp4Quantizer
_Stack = _stacking.Stack
_publish.publish_classes(__name__)

_adapters.register()
_interface.register()
_quantizers.register()
_trainer.register()
if _find_spec("transformers.distributed.expert_parallel"):  # Later than the oldest that we take.
    from evenmoe.hf import _distributed

    _distributed.register()
