import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe import _families
from evenmoe._activation import Activation
from evenmoe._checkpoint import Checkpoint
from evenmoe._experts import experts
from evenmoe._library import check_type, complaint
from evenmoe._route import route


class MoE(nn.Module):
    """A whole layer: router, experts and an optional shared expert. Maps [..., H] to [..., H].

    Args:
        hidden_size: H.
        intermediate_size: I, the width inside an expert.
        num_experts: E.
        top_k: Experts a token.
        activation: For the experts and the shared expert.
        bias: The experts' projections have biases.
        shared_intermediate_size: The width of an expert that every token passes through, or 0.
        router_bias: The router's logits have a bias.
        router_fp32: Compute the logits in fp32, whatever the layer's type.
        score_bias: Keep an fp32 buffer that is passed to ``route`` as its bias.
        scoring, renormalize, groups, top_groups, scale: As for ``route``.
    """

    score_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: Activation = Activation(),
        bias: bool = False,
        shared_intermediate_size: int = 0,
        router_bias: bool = False,
        router_fp32: bool = False,
        score_bias: bool = False,
        scoring: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_size("hidden_size", hidden_size)
        _check_size("intermediate_size", intermediate_size)
        _check_size("num_experts", num_experts)
        _check_size("shared_intermediate_size", shared_intermediate_size, least=0)
        check_type("MoE", "activation", activation, Activation)
        if dtype not in (None, *_families.FLOATS):
            raise TypeError(complaint("MoE", "dtype", "be float32, float16 or bfloat16", dtype))
        self.top_k = top_k
        self.activation = activation
        self.router_fp32 = router_fp32
        self._routing: dict[str, Any] = {
            "scoring": scoring,
            "renormalize": renormalize,
            "groups": groups,
            "top_groups": top_groups,
            "scale": scale,
        }
        # Routing no tokens checks the settings before anything large is allocated.
        route(torch.empty(0, num_experts, device="cpu"), top_k, **self._routing)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        halves, shared = 2 if activation.gated else 1, shared_intermediate_size
        self.router = nn.Linear(hidden_size, num_experts, router_bias, device=device, dtype=dtype)
        self.gate_up = parameter(num_experts, halves * intermediate_size, hidden_size)
        self.down = parameter(num_experts, hidden_size, intermediate_size)
        self.gate_up_bias = parameter(num_experts, halves * intermediate_size) if bias else None
        self.down_bias = parameter(num_experts, hidden_size) if bias else None
        self.shared_gate_up = parameter(halves * shared, hidden_size) if shared else None
        self.shared_down = parameter(hidden_size, shared) if shared else None
        steering = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("score_bias", steering if score_bias else None)
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        layer: int = 0,
        *,
        revision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Loads one layer of a safetensors checkpoint, downloading only the shards that hold it.

        Args:
            folder_or_hub_id: A folder with config.json, or a model on the Hugging Face Hub.
            layer: Its index among all the model's layers, dense ones included.
            revision: A branch, tag or commit on the Hub.
            device: By default, PyTorch's default device.
            dtype: By default, the type of the checkpoint's experts.
        """
        check_type("MoE.from_pretrained", "layer", layer, int)
        source = _families.LayerSource(Checkpoint(folder_or_hub_id, revision), layer)
        module = cls(**source.settings, device="meta", dtype=dtype or source.dtype())
        module.to_empty(device=torch.get_default_device() if device is None else device)
        source.fill(module.state_dict())
        return module

    def reset_parameters(self) -> None:
        """Matrices are drawn as ``nn.Linear`` draws them; the experts' biases are zero."""
        self.router.reset_parameters()
        for matrices in (self.gate_up, self.down, self.shared_gate_up, self.shared_down):
            if matrices is not None:
                bound = matrices.shape[-1] ** -0.5
                nn.init.uniform_(matrices, -bound, bound)
        for bias in (self.gate_up_bias, self.down_bias, self.score_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and ids, both [T, K], for the T tokens in x [..., H]."""
        self._check(x)
        x = x.reshape(-1, x.shape[-1])
        if self.router_fp32:
            with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
                bias = None if self.router.bias is None else self.router.bias.float()
                logits = nn.functional.linear(x.float(), self.router.weight.float(), bias)
        else:
            logits = self.router(x)
        return route(logits, self.top_k, bias=self.score_bias, **self._routing)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.route(x)
        rows = x.reshape(-1, x.shape[-1])
        y = experts(rows, ids, weights, **self._expert_arguments())
        if self.shared_gate_up is not None and self.shared_down is not None:
            everyone = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            shared = self.shared_gate_up[None], self.shared_down[None]
            y = y + experts(rows, *everyone, *shared, activation=self.activation)
        return y.view(x.shape)

    def extra_repr(self) -> str:
        count, hidden, inner = self.down.shape
        shared = "" if self.shared_down is None else f", shared={self.shared_down.shape[1]}"
        return f"H={hidden}, I={inner}, E={count}, K={self.top_k}{shared}, {self.activation}"

    def _expert_arguments(self) -> dict[str, Any]:
        names = ("gate_up", "down", "gate_up_bias", "down_bias", "activation")
        return {name: getattr(self, name) for name in names}

    def _check(self, x: Tensor) -> None:
        check_type("MoE", "x", x, Tensor)
        down = self.down
        if x.dim() == 0 or x.shape[-1] != down.shape[1]:
            rule = f"have shape [..., H={down.shape[1]}]"
            raise ValueError(complaint("MoE", "x", rule, list(x.shape)))
        if x.device != down.device:
            raise ValueError(complaint("MoE", "x", f"be on {down.device} like the layer", x.device))
        if x.dtype != down.dtype and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            raise TypeError(complaint("MoE", "x", f"be {down.dtype} like the layer", x.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting the layer must not round the score bias, or tokens would pick other experts."""
        exact = self.score_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if (
            exact is not None
            and self.score_bias is not None
            and self.score_bias.dtype != exact.dtype
        ):
            self.score_bias = exact.to(self.score_bias.device)
        return self


def _check_size(name: str, size: int, least: int = 1) -> None:
    check_type("MoE", name, size, int)
    if size < least:
        raise ValueError(complaint("MoE", name, f"be at least {least}", size))
