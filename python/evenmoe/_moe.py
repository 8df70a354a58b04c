import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe import _families, _sharding
from evenmoe._activation import Activation
from evenmoe._checkpoint import Checkpoint
from evenmoe._experts import experts
from evenmoe._library import check_type, complaint
from evenmoe._load import Load, load_of
from evenmoe._route import route
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._sharing import Settings, SharedBuffers, shared_buffers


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
        group: A process group or ``comm.Team`` whose ranks split the experts, and all run the layer
            together. Layers of one group and shape share a buffer, made when they first run.
        max_tokens: With a group, the most tokens that a rank passes in one call.
        balance, timeout: With a group, as for ``ep.Buffer``.
        buffer: In place of those four, a buffer of your own.

    Attributes:
        local_experts: The range of experts whose parameters this rank holds.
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
        group: Any = None,
        max_tokens: int | None = None,
        balance: str = "auto",
        timeout: float = 100.0,
        buffer: Buffer | None = None,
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
        self._buffer: Any = None  # What experts() takes: a Buffer, SharedBuffers or None.
        self.local_experts = range(num_experts)
        if group is not None or buffer is not None or max_tokens is not None:
            settings = Settings(max_tokens or 0, hidden_size, top_k, num_experts, balance, timeout)
            self._buffer, rank, ranks = _join(group, max_tokens, buffer, settings)
            share = num_experts // ranks
            self.local_experts = range(rank * share, (rank + 1) * share)
        held = len(self.local_experts)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        halves, shared = 2 if activation.gated else 1, shared_intermediate_size
        self.router = nn.Linear(hidden_size, num_experts, router_bias, device=device, dtype=dtype)
        self.gate_up = parameter(held, halves * intermediate_size, hidden_size)
        self.down = parameter(held, hidden_size, intermediate_size)
        self.gate_up_bias = parameter(held, halves * intermediate_size) if bias else None
        self.down_bias = parameter(held, hidden_size) if bias else None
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
        group: Any = None,
        max_tokens: int | None = None,
        balance: str = "auto",
        timeout: float = 100.0,
        buffer: Buffer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Loads one layer of a safetensors checkpoint, downloading only the shards that hold it.

        Args:
            folder_or_hub_id: A folder with config.json, or a model on the Hugging Face Hub.
            layer: Its index among all the model's layers, dense ones included.
            revision: A branch, tag or commit on the Hub.
            group, max_tokens, balance, timeout, buffer: As for the constructor. Each rank reads
                only its own experts.
            device: By default, PyTorch's default device.
            dtype: By default, the type of the checkpoint's experts.
        """
        check_type("MoE.from_pretrained", "layer", layer, int)
        source = _families.LayerSource(Checkpoint(folder_or_hub_id, revision), layer)
        module = cls(
            **source.settings,
            group=group,
            max_tokens=max_tokens,
            balance=balance,
            timeout=timeout,
            buffer=buffer,
            device="meta",
            dtype=dtype,
        )
        module.to(dtype or source.dtype(module.local_experts.start))
        module.to_empty(device=torch.get_default_device() if device is None else device)
        state = module.state_dict(keep_vars=True)
        source.fill({name: tensor.detach() for name, tensor in state.items()}, module.local_experts)
        return module

    def reset_parameters(self) -> None:
        """Matrices are drawn as ``nn.Linear`` draws them; the experts' biases are zero.

        Ranks that are seeded alike get the same router and shared expert, but different experts.
        """
        self.router.reset_parameters()
        own = None
        if self._buffer is not None and not self.down.is_meta:
            seed = int(torch.randint(2**31, (), device="cpu")) + self.local_experts.start
            own = torch.Generator(self.down.device).manual_seed(seed)
        all_matrices = self.gate_up, self.down, self.shared_gate_up, self.shared_down
        for matrices, generator in zip(all_matrices, (own, own, None, None), strict=True):
            if matrices is not None:
                bound = matrices.shape[-1] ** -0.5
                nn.init.uniform_(matrices, -bound, bound, generator)
        for bias in (self.gate_up_bias, self.down_bias, self.score_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and ids, both [T, K], for the T tokens in x [..., H]."""
        return self._pick(self._logits(x))

    def forward(self, x: Tensor, *, return_load: bool = False) -> Tensor | tuple[Tensor, Load]:
        """With ``return_load``, also this call's load-balancing ``loss`` and ``counts`` [E]."""
        if not return_load:
            return self._apply_experts(x, *self.route(x))
        logits = self._logits(x)
        weights, ids = self._pick(logits)
        return self._apply_experts(x, weights, ids), load_of(logits, ids, self._routing["scoring"])

    def _logits(self, x: Tensor) -> Tensor:
        self._check(x)
        x = x.reshape(-1, x.shape[-1])
        if self.router_fp32:
            with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
                bias = None if self.router.bias is None else self.router.bias.float()
                return nn.functional.linear(x.float(), self.router.weight.float(), bias)
        logits: Tensor = self.router(x)
        return logits

    def _pick(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return route(logits, self.top_k, bias=self.score_bias, **self._routing)

    def _apply_experts(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = experts(rows, ids, weights, **self._expert_arguments(), buffer=self._buffer)
        if self.shared_gate_up is not None and self.shared_down is not None:
            everyone = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            shared = self.shared_gate_up[None], self.shared_down[None]
            y = y + experts(rows, *everyone, *shared, activation=self.activation)
        return y.view(x.shape)

    def as_shard(self, tensor: Tensor) -> Tensor:
        """A tensor with an entry for each local expert, as a checkpoint should see it.

        Across a process group that is a DTensor over the same memory, sharded on dim 0, and
        otherwise the tensor itself. ``state_dict`` does this for the parameters; use it for an
        optimiser's state.
        """
        check_type("MoE.as_shard", "tensor", tensor, Tensor)
        if tensor.shape[:1] != (len(self.local_experts),):
            rule = f"have shape [m={len(self.local_experts)}, ...]"
            raise ValueError(complaint("MoE.as_shard", "tensor", rule, list(tensor.shape)))
        return _sharding.as_shard(tensor, self._buffer._group) if self._is_sharded() else tensor

    def _is_sharded(self) -> bool:
        return self._buffer is not None and _sharding.is_process_group(self._buffer._group)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_sharded() and not keep_vars:
            for key in _expert_keys(destination, prefix):
                destination[key] = _sharding.as_shard(destination[key], self._buffer._group)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **named: Any) -> None:
        if self._is_sharded():
            for key in _expert_keys(state_dict, prefix):  # PyTorch passes a copy of the caller's.
                state_dict[key] = _sharding.own_shard(key, state_dict[key], self._buffer._group)
        super()._load_from_state_dict(state_dict, prefix, *args, **named)

    def extra_repr(self) -> str:
        (_, hidden, inner), count = self.down.shape, self.router.out_features
        shared = "" if self.shared_down is None else f", shared={self.shared_down.shape[1]}"
        here = "" if self._buffer is None else f" ({self.local_experts} here)"
        return f"H={hidden}, I={inner}, E={count}{here}, K={self.top_k}{shared}, {self.activation}"

    def _expert_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*_families.PER_EXPERT, "activation")}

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
        exact, device, dtype = self.score_bias, self.down.device, self.down.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        moved = device.type != "meta" and (device, dtype) != (self.down.device, self.down.dtype)
        if moved and isinstance(self._buffer, SharedBuffers):
            self._buffer.release()
        if (
            exact is not None
            and self.score_bias is not None
            and self.score_bias.dtype != exact.dtype
        ):
            self.score_bias = exact.to(self.score_bias.device)
        return self


def _join(
    group: Any, max_tokens: int | None, buffer: Buffer | None, settings: Settings
) -> tuple[Buffer | SharedBuffers, int, int]:
    """The layer's buffer, its rank, and the number of ranks."""
    if buffer is not None:
        check_type("MoE", "buffer", buffer, Buffer)
        if group is not None or max_tokens is not None:
            rule = "be left out, since the buffer has its own"
            raise ValueError(complaint("MoE", "group and max_tokens", rule, "one of them"))
        shape = "H={}, K={} and E={}".format
        wanted = shape(settings.hidden, settings.top_k, settings.experts)
        got = shape(buffer.hidden_nvsh_buffer_view.shape[1], buffer._sizes.K, buffer._sizes.E)
        if got != wanted:
            raise ValueError(complaint("MoE", "buffer", f"have {wanted} like the layer", got))
        return buffer, buffer._rank, buffer._sizes.R
    if group is None or max_tokens is None:
        missing, given = ("group", "max_tokens") if group is None else ("max_tokens", "group")
        raise ValueError(complaint("MoE", missing, f"be given together with {given}", None))
    _check_size("max_tokens", max_tokens)
    if settings.balance not in ("exact", "auto", "off"):
        rule = "be one of exact, auto, off"
        raise ValueError(complaint("MoE", "balance", rule, repr(settings.balance)))
    buffers = shared_buffers(group, settings)
    rank, ranks = buffers._team.rank, buffers._team.size
    if settings.experts % ranks:
        rule = f"be a multiple of the group's {ranks} ranks"
        raise ValueError(complaint("MoE", "num_experts", rule, settings.experts))
    return buffers, rank, ranks


def _expert_keys(state: dict[str, Any], prefix: str) -> list[str]:
    return [prefix + name for name in _families.PER_EXPERT if prefix + name in state]


def _check_size(name: str, size: int, least: int = 1) -> None:
    check_type("MoE", name, size, int)
    if size < least:
        raise ValueError(complaint("MoE", name, f"be at least {least}", size))
