"""Reads a checkpoint's layer into an MoE."""

from typing import Any

import torch
from torch import Tensor

from evenmoe._checkpoint import families
from evenmoe._checkpoint.layer_source import LayerSource
from evenmoe._checkpoint.messages import load_error
from evenmoe._sharding import own_experts


def fill(module: Any, source: LayerSource, device: torch.device, dtype: torch.dtype | None) -> None:
    """The module is on the meta device. Only this rank's experts are read."""
    source.check(_own_state(module), module.local_experts)
    module.to(dtype or source.dtype(module.local_experts.start))
    if module.router_fp32 and source.router_dtype() == torch.float32:
        module._input_dtype = module._dtype
        module.router.float()  # Rounding it would change some tokens' picks.
    # These leave first, so that no memory is taken for them as floats.
    packed = [n for n in _own_state(module) if n in families.MATRICES and source.is_quantized(n)]
    module._parameters.update(dict.fromkeys(packed))
    module.to_empty(device=device)
    source.fill(_own_state(module), module.local_experts)
    if (table := module._buffers.get("hash_table")) is not None and not table.is_meta:
        count, (least, most) = module.router.out_features, map(int, table.aminmax())
        if least < 0 or most >= count:
            rule = f"hold experts from 0 to {count - 1}"
            raise ValueError(load_error("gate.tid2eid", rule, least if least < 0 else most))
    for name in packed:
        module._hold(name, source.quantized(name, module.local_experts, device))


def _own_state(module: Any) -> dict[str, Tensor]:
    """Plain views of this rank's part of the state."""
    return {name: own_experts(tensor) for name, tensor in module.state_dict().items()}
