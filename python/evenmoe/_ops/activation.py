from dataclasses import dataclass
from typing import Any

from evenmoe._torch.argument_types import check_optional, check_types


@dataclass(frozen=True)
class Activation:
    """The function between an expert's two projections, computed in fp32. The default is SwiGLU.

    With ``f`` the kind, a gated activation is
    ``f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`` and one without a gate is
    ``f(min(up, limit))``. gpt-oss uses
    ``Activation(interleaved=True, alpha=1.702, limit=7.0, up_offset=1.0)``, Kimi K3
    ``Activation("situ", gate_cap=4.0, up_cap=25.0)``, and Step
    ``Activation("silu_clamp", limit=7.0)``.

    Attributes:
        kind: "silu" (``g * sigmoid(alpha * g)``), "gelu", "gelu_tanh", "relu2", "identity",
            "situ" (``gate_cap * tanh(g / gate_cap) * sigmoid(g)``) or "silu_clamp"
            (``min(g * sigmoid(g), limit)``, where ``g`` itself is not limited).
        gated: The first projection has 2I channels, gate and up, rather than I.
        interleaved: Gate and up channels alternate; otherwise all gates come first.
        alpha: The sigmoid's slope, for "silu" only.
        limit: Positive, or None for no clamp.
        up_offset: Added to the clamped up channel.
        gate_cap: Positive, for "situ" only.
        up_cap: For "situ" only. If given, ``up`` first becomes ``up_cap * tanh(up / up_cap)``.
    """

    kind: str = "silu"
    gated: bool = True
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    gate_cap: float = 1.0
    up_cap: float | None = None

    def __post_init__(self) -> None:
        check_types("Activation", str, kind=self.kind)
        check_types("Activation", bool, gated=self.gated, interleaved=self.interleaved)
        check_types("Activation", float, alpha=self.alpha, up_offset=self.up_offset)
        check_types("Activation", float, gate_cap=self.gate_cap)
        check_optional("Activation", float, limit=self.limit, up_cap=self.up_cap)


def values_of(a: Activation) -> tuple[Any, ...]:
    """The fields in order, as the core takes them. ``astuple`` is too slow for every call."""
    return a.kind, a.gated, a.interleaved, a.alpha, a.limit, a.up_offset, a.gate_cap, a.up_cap
