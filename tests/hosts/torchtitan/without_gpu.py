"""Lets torchtitan's engine run on the CPU, with the queries and ops that only GPUs have."""

from types import SimpleNamespace

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

_library = torch.library.Library("aten", "IMPL")


def _addmm_into(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(total, a.to(out_dtype), b.to(out_dtype), beta=beta, alpha=alpha, out=out)


def _divide_gradients(module, factor, real=FSDPModule.set_gradient_divide_factor):
    real(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # Gloo cannot scale as it sums.


def _all_to_all(outputs, inputs, group):
    """Gloo's takes only equal sizes."""
    received, sizes = torch.cat(outputs), [list(map(len, each)) for each in (outputs, inputs)]
    torch.distributed.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    torch._foreach_copy_(outputs, received.split(sizes[0]))


def install():
    """Before the modules that import the two names below."""
    _library.impl("addmm.dtype_out", _addmm_into, "CPU")
    _library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    FSDPModule.set_gradient_divide_factor = _divide_gradients
    torch.distributed.all_to_all = _all_to_all
    utils.device_type = "cpu"
    utils.device_module = SimpleNamespace(
        **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
        get_device_name=lambda device: "cpu",
        get_device_properties=lambda device: SimpleNamespace(total_memory=1),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
