"""An engine's MoE layer, as evenmoe runs it."""

import re
import weakref
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from evenmoe import _core
from evenmoe._experts.call import experts, plan_experts
from evenmoe._experts.routed import Router, routed_experts
from evenmoe._ops.activation import Activation
from evenmoe._quant.tensor import QuantizedTensor, name_of
from evenmoe._serving.checks import require
from evenmoe._serving.exchange import COPY_COST, Ranks, buffer_for, decoding_tokens, leanest_pool
from evenmoe._serving.projection import Projection

_PREFIXES = "w13_", "w2_"  # Both engines' names for gate_up and down.


class LayerConfig(NamedTuple):
    """A layer on one rank.

    Attributes:
        switch: The environment variable that turned the plug-in on.
        experts: Those on this rank.
        intermediate_size: This rank's part of it.
        max_tokens: The most in one call. Ranks that all have the same tokens may pass more.
        scales_input: Whether the routing weight multiplies an expert's input, not its output.
        scale: A factor of the result.
        scale_format: As for ``experts``.
        bitwise_invariance: Likewise.
        is_dummy: Whether the first weights are random.
        ranks: For expert parallelism.
    """

    switch: str
    name: str
    experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    max_tokens: int
    dtype: torch.dtype
    activation: Activation
    scales_input: bool
    scale: float
    scale_format: str
    bitwise_invariance: bool
    is_dummy: bool
    ranks: Ranks | None


_unloaded = weakref.WeakSet["ServedLayer"]()
_unreported = defaultdict[str, list[str]](list)  # Layers' names, by what they run.


class ServedLayer:
    """Make it once the engine has made the parameters of ``module``, and before it loads them."""

    def __init__(self, module: nn.Module, config: LayerConfig) -> None:
        switch, name, count, top_k, hidden, inner, *_ = self._config = config
        rule = "have one pick a token, as its routing weights scale the experts' input"
        require(switch, top_k == 1 or not config.scales_input, name, rule, top_k)
        activation = config.activation
        gate_up = count, inner * (1 + activation.gated), hidden
        parts = 2 if activation.gated and not activation.interleaved else 1
        self._projections = (
            Projection(switch, name, module, _PREFIXES[0], gate_up, parts),
            Projection(switch, name, module, _PREFIXES[1], (count, hidden, inner), 1),
        )
        self._weights = first, second = tuple(each.weights for each in self._projections)
        self._options: dict[str, Any] = {
            "activation": activation,
            "quantize_activations": _wants_fp8(first) and _wants_fp8(second),
            "scale_format": config.scale_format,
            "bitwise_invariance": config.bitwise_invariance,
        }
        self._buffer: Any = None
        self._decoding: tuple[int, Any] = -1, None  # A buffer for up to so many tokens.
        module.register_state_dict_pre_hook(self._refuse_private_layout)
        _unloaded.add(self)

    def check_loader(self, loader: str, raw_loaders: Collection[str]) -> None:
        """Those copy parameters as some kernel had laid them out."""
        is_repacked = any(projection.is_repacked for projection in self._projections)
        rule = "read checkpoints, for weights that evenmoe repacks"
        holds = not is_repacked or loader not in raw_loaders
        require(self._config.switch, holds, "--load-format", rule, loader)

    @torch.no_grad()
    def unpack(self, module: nn.Module) -> None:
        """Before the engine loads some weights again, unless it restores their shapes itself."""
        for projection in self._projections:
            projection.unpack(module)

    @torch.no_grad()
    def pack(
        self, module: nn.Module, gate_up_bias: Tensor | None, down_bias: Tensor | None
    ) -> str | None:
        """After each load. The first is collective, and for a model's last layer gives its report.

        The biases of the first call are kept, so later loads must end up in their memory.
        """
        is_first = self in _unloaded
        for projection in self._projections:
            projection.pack(module, self._config.is_dummy and is_first)
        if not is_first:
            return None
        self._options |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        _unreported[self._start()].append(self._config.name)
        _unloaded.remove(self)
        return None if _unloaded else _report()

    @property
    def can_route(self) -> bool:
        """Under bitwise invariance every batch must have the same router, and so the engine's."""
        config = self._config
        is_plain = config.scale == 1 and not (config.scales_input or config.bitwise_invariance)
        return is_plain and config.ranks is None

    def with_routing(self, x: Tensor, logits: Tensor, router: Router) -> Tensor:
        return routed_experts(x, logits, router, *self._weights, **self._options)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, most: int | None = None) -> Tensor:
        """Ids count over all ranks' experts. The engine sums the results of ``Ranks.sharing``.

        ``most`` bounds every rank's tokens, if the engine knows that. All ranks pass the same.
        """
        config, matrices, options = self._config, self._weights, self._options
        if config.scales_input:
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        if config.scale != 1:
            weights = weights * config.scale
        if (ranks := config.ranks) is None:
            return experts(x, ids, weights, *matrices, **options)
        few, small = self._decoding
        buffer = small if most is not None and most <= few else self._buffer
        if ranks.sharing == 1:
            return experts(x, ids, weights, *matrices, **options, buffer=buffer)
        count, is_everywhere = len(x), ranks.sharing == ranks.size
        # No plan would copy an expert for so few. But each rank rounds a part of a token's sum.
        if is_everywhere and ids.numel() <= COPY_COST and not config.bitwise_invariance:
            return experts(x, ids - ranks.rank * config.experts, weights, *matrices, **options)
        # Ranks with tokens of their own must not differ in their number of calls.
        starts = list(range(0, count, config.max_tokens)) if is_everywhere else [0]
        y = torch.zeros_like(x)
        for own in map(ranks.share_of, starts, [*starts[1:], count]):
            tokens = x[own], ids[own], weights[own]
            experts(*tokens, *matrices, **options, buffer=buffer, out=y[own])
        return y

    def _refuse_private_layout(self, module: nn.Module, *_: object) -> None:
        """An engine takes a state dict to save it, and no other release could read that."""
        is_packed = any(projection.is_packed(module) for projection in self._projections)
        rule, got = "hold no repacked weights, for a state dict", "weights in a private layout"
        require(self._config.switch, not is_packed, self._config.name, rule, got)

    def _start(self) -> str:
        """Fails now if a call would, and says what the layer runs."""
        config, device = self._config, self._weights[0].device

        def tokens(count: int) -> tuple[Tensor, Tensor, Tensor]:
            x = torch.empty(count, config.hidden_size, dtype=config.dtype, device=device)
            ids = x.new_empty(count, config.top_k, dtype=torch.int32)
            return x, ids, torch.empty_like(ids, dtype=torch.float32)

        def kernels(count: int) -> str:
            plan = plan_experts(*tokens(count), *self._weights, **self._options)
            return f"{_either(plan.gate_up, plan.down)} for {count}"

        most, (first, second) = config.max_tokens, map(_format_of, self._weights)
        parts = [f"{_either(first, second)} weights"]
        parts += ["fp8 activations"] * self._options["quantize_activations"]
        parts += ["bitwise invariance"] * config.bitwise_invariance
        parts += [f"kernels {kernels(1)} and {kernels(most)} tokens"]
        if (ranks := config.ranks) is not None:
            parts += self._join(ranks)
            # Reserves the replicas' slots, before the engine gives all free memory to its cache.
            experts(*tokens(0), *self._weights, **self._options, buffer=self._buffer)
        return ", ".join(parts)

    def _join(self, ranks: Ranks) -> list[str]:
        """Finds the layer's buffers, and describes them."""
        config = self._config
        placement = self._weights[0].device, config.dtype
        share = -(-config.max_tokens // ranks.sharing)
        shape = config.hidden_size, config.top_k, ranks.size * config.experts
        expert = sum(each.nbytes for each in self._weights) // config.experts
        row = (config.hidden_size + config.intermediate_size) * config.dtype.itemsize
        slots = leanest_pool((share, *shape), ranks.size, expert, row)
        buffer = buffer_for(config.switch, ranks, (share, *shape), *placement, max_replicas=slots)
        self._buffer = buffer.for_layer()
        parts = [f"balanced over {ranks.size} ranks by the {buffer.transport} transport"]
        few = decoding_tokens(ranks)
        if 0 < few < share and buffer.transport == "symmetric" and not config.bitwise_invariance:
            small = buffer_for(config.switch, ranks, (few, *shape), *placement, token_padding=1)
            self._decoding = few * ranks.sharing, small.for_layer()
            parts += [f"the latency path for up to {few * ranks.sharing} tokens a rank"]
        return parts


def _wants_fp8(weights: Tensor | QuantizedTensor) -> bool:
    """Activations, as the checkpoints of these weights ask."""
    if isinstance(weights, Tensor):
        return False
    return name_of(weights) in ("fp8_block", "fp8_row") or weights.input_scales is not None


def _format_of(weights: Tensor | QuantizedTensor) -> str:
    if isinstance(weights, Tensor):
        return str(weights.dtype).removeprefix("torch.")
    return name_of(weights)


def _either(gate_up: str, down: str) -> str:
    return gate_up if gate_up == down else f"{gate_up}/{down}"


def _report() -> str:
    kinds = (f"{_abridged(names)} with {kind}" for kind, names in _unreported.items())
    count = sum(map(len, _unreported.values()))
    line = f"evenmoe {_core.version} runs {count} MoE layers: {'; '.join(kinds)}"
    _unreported.clear()
    return line


def _abridged(names: list[str]) -> str:
    """Such as "layers.{1-3,5}.experts"."""
    runs = defaultdict[tuple[str, ...], list[list[int]]](list)
    for name in names:
        before, *rest = re.split(r"(\d+)", name, maxsplit=1)
        spans = runs[before, *rest[1:]]
        if rest and spans and spans[-1][-1] + 1 == int(rest[0]):
            spans[-1][1:] = [int(rest[0])]
        elif rest:
            spans.append([int(rest[0])])
    listed = {key: ",".join("-".join(map(str, span)) for span in runs[key]) for key in runs}
    return ", ".join(f"{{{numbers}}}".join(key) for key, numbers in listed.items())
