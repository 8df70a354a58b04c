"""Describes an MoE to the code that takes peft's adapters."""

from typing import Any

from evenmoe._checkpoint import families
from evenmoe._peft import Matrix
from evenmoe._sharding import sharding_of

_PARAMETERS = (*families.PER_EXPERT, "shared_gate_up", "shared_down", "expert_scale")


def describe(kind: Any, module: Any) -> dict[str, Matrix | None]:
    if not isinstance(module, kind):
        return {}
    description: dict[str, Matrix | None] = dict.fromkeys(_PARAMETERS)
    sharding = sharding_of(module)
    for name in families.MATRICES:
        if name in module._packed:
            count, *shape = getattr(module, name).shape
            if name in families.PER_EXPERT:
                shape.insert(0, count if not sharding or sharding.mesh is None else sharding.count)
            description[name] = Matrix(shape)
        elif type(module).forward is kind.forward:  # Another may read the weights itself.
            description[name] = Matrix()
    return description
