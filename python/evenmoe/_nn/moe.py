import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from evenmoe._checkpoint import families
from evenmoe._checkpoint.layer_source import LayerSource
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._experts.call import experts
from evenmoe._experts.request import check_scale_format
from evenmoe._nn.adapters import describe
from evenmoe._nn.arguments import check_input, check_size, checked_matrices, join, stacked
from evenmoe._nn.initial import reset
from evenmoe._nn.linears import call_in_fp32, call_invariantly
from evenmoe._nn.packed import PackedModule, sparing
from evenmoe._nn.padding import finite, normalized, padded_call, shared_weights, weighted_input
from evenmoe._nn.pretrained import fill
from evenmoe._nn.router import Load, checked_token_ids, load_of, route_by_table
from evenmoe._ops.activation import Activation
from evenmoe._ops.route import route
from evenmoe._peft import describe_with, lora_arguments, watch_for_peft
from evenmoe._quant.formats import FLOATS
from evenmoe._quant.tensor import OPTIONAL_PARTS, QuantizedTensor, quantize
from evenmoe._sharding import group_of, is_dtensor, own_experts, shard_experts, sharding_of
from evenmoe._torch.argument_types import check_optional, check_precision, check_types
from evenmoe._torch.library import check_type, error_message
from evenmoe._torch.limits import MAX_EXPERTS, MAX_WIDTH
from evenmoe.ep._buffer import Buffer
from evenmoe.ep._shared_buffers import Settings

_SUFFIXES = ("", "_data", "_scales", *(f"_{part}" for part in OPTIONAL_PARTS))
_SPLIT_NAMES = [name + suffix for name in families.PER_EXPERT for suffix in _SUFFIXES]
_SETTINGS = (
    "activation",
    "quantize_activations",
    "scale_format",
    "precision",
    "bitwise_invariance",
)
_EXPERT_ARGUMENTS = (*families.PER_EXPERT, *_SETTINGS)


class MoE(PackedModule):
    """A whole layer: a router, its experts, and an optional shared expert.

    It maps ``[..., H]`` to ``[..., H]``. The state holds ``router.weight``, ``gate_up`` and
    ``down`` and, where asked for, ``router.bias``, ``gate_up_bias``, ``down_bias``,
    ``shared_gate_up``, ``shared_down``, ``shared_gate.weight``, ``to_latent.weight``,
    ``latent_norm.weight``, ``from_latent.weight``, ``router_norm.weight``, ``input_norm.weight``,
    ``expert_scale``, ``hash_table`` and ``score_bias``.

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside an expert.
        num_experts: E, over all ranks.
        top_k: K, the experts that each token picks.
        activation: For the experts and the shared expert.
        bias: Whether the experts' projections have biases.
        shared_intermediate_size: The inner width of an expert that every token passes through, or
            0 for none. Its output is added to the experts'.
        shared_activation: For the shared expert, if it is not ``activation``.
        shared_gate: Multiply its output by the sigmoid of a linear function of the token.
        latent_size: If not 0, the experts work at this width in place of H, between the linear
            layers ``to_latent`` and ``from_latent``. The router and the shared expert stay at H.
        latent_norm_eps: If given, the experts' sum passes through ``latent_norm``, an RMS norm with
            this epsilon, before ``from_latent``, as in Kimi K3.
        input_norm_eps: If given, the layer normalises its input twice, with RMS norms of this
            epsilon, as Gemma 4 does. The router reads ``router_norm(x) / sqrt(H)``, and all else
            reads ``input_norm(x)``.
        expert_scale: Keep a parameter ``[E]`` that multiplies each expert's routing weights.
        hash_vocab_size: If not 0, a token's experts are the row of the int64 buffer ``hash_table``
            (``[hash_vocab_size, K]``) that its id names, as in DeepSeek-V4's first layers. The
            router only weighs them, so a softmax is over those K. It rules out groups and
            ``score_bias``.
        weight_on_input: Multiply an expert's input by the routing weight, in place of its output,
            as Llama 4 does. ``top_k`` must be 1.
        router_bias: Whether the router's logits have a bias.
        router_fp32: Compute the logits in fp32, whatever the layer's type. ``router`` is still
            called, with its hooks and adapters.
        score_bias: Keep a buffer that is passed to ``route`` as its bias. It stays fp32 when the
            layer is cast.
        scoring: "softmax" over all experts, "sigmoid" or "sqrtsoftplus".
        renormalize: Divide a token's weights by their sum.
        groups: Equal runs of experts, as for ``route``.
        top_groups: How many of the best groups a token may pick from.
        group_score: Rates a group by its two best scores summed ("top2"), or by its best ("max").
        scale: Multiplies the routing weights.
        quantize_activations: As for ``experts``; for a shared expert, only if it is quantised.
        scale_format: As for ``experts``.
        precision: As for ``experts``, and for a shared expert too. The router keeps its type.
        bitwise_invariance: As for ``experts``, and for the router and the other dense parts too.
        group: A process group, DeviceMesh or ``comm.Team`` whose ranks split the experts, and all
            run the layer together. A mesh splits them along its "ep" or else its last axis, and
            replicates them along the others. Layers of one group and shape share a buffer.
        max_tokens: With a group, the most tokens that a rank passes in one call.
        balance: With a group: "exact", "auto" or "off", as for ``ep.Buffer``.
        timeout: With a group, the seconds that a wait for a peer may last.
        copy_cost: With a group, as for ``ep.Buffer``.
        transport: With a group, how rows travel between ranks, as for ``ep.Buffer``.
        max_replicas: With a group, as for ``ep.Buffer``. It saves memory in inference.
        buffer: A buffer of your own, in place of the seven arguments above.
        device: Of the parameters.
        dtype: Of the parameters: float32, float16 or bfloat16.

    Attributes:
        gate_up: ``[E, 2I, H]``, a Parameter or a frozen QuantizedTensor. Either may be assigned, as
            to the next three. Across processes the experts' parameters are DTensors, whose gradient
            is the mean over the ranks.
        down: ``[E, H, I]``.
        shared_gate_up: The shared expert's, or None. A quantised one is a stack of one matrix.
        shared_down: Likewise.
        score_bias: ``[E]`` in fp32, or None.
        local_experts: The range of experts whose parameters this rank holds.
        top_k: As given.
        activation: As given.
        shared_activation: As given.
        router_fp32: As given.
        quantize_activations: As given.
        scale_format: As given.
        precision: As given. It may be set later.
        bitwise_invariance: As given. It may be set later.
    """

    gate_up: Any
    down: Any
    shared_gate_up: Any
    shared_down: Any
    score_bias: Tensor | None
    # For pickles that have none.
    scale_format, weight_on_input, bitwise_invariance = "float32", False, False
    precision: str | None = None
    shared_activation: Activation | None = None
    _input_dtype: torch.dtype | None = None  # If the router's is wider.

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
        shared_activation: Activation | None = None,
        shared_gate: bool = False,
        latent_size: int = 0,
        latent_norm_eps: float | None = None,
        input_norm_eps: float | None = None,
        expert_scale: bool = False,
        hash_vocab_size: int = 0,
        weight_on_input: bool = False,
        router_bias: bool = False,
        router_fp32: bool = False,
        score_bias: bool = False,
        scoring: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        group_score: str = "top2",
        scale: float = 1.0,
        quantize_activations: bool = False,
        scale_format: str = "float32",
        precision: str | None = None,
        bitwise_invariance: bool = False,
        group: Any = None,
        max_tokens: int | None = None,
        balance: str = "auto",
        timeout: float | None = None,
        copy_cost: int | None = None,
        transport: str = "auto",
        max_replicas: int | None = None,
        buffer: Buffer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_size("MoE", "hidden_size", hidden_size, MAX_WIDTH)
        check_size("MoE", "intermediate_size", intermediate_size, MAX_WIDTH)
        check_size("MoE", "num_experts", num_experts, MAX_EXPERTS)
        check_size("MoE", "top_k", top_k, num_experts)
        check_size(
            "MoE", "shared_intermediate_size", shared_intermediate_size, MAX_WIDTH, minimum=0
        )
        check_size("MoE", "latent_size", latent_size, MAX_WIDTH, minimum=0)
        check_size("MoE", "hash_vocab_size", hash_vocab_size, families.MAX_VOCABULARY, minimum=0)
        check_type("MoE", "activation", activation, Activation)
        check_optional("MoE", Activation, shared_activation=shared_activation)
        check_type("MoE", "quantize_activations", quantize_activations, bool)
        check_type("MoE", "weight_on_input", weight_on_input, bool)
        check_types("MoE", bool, bias=bias, router_bias=router_bias, shared_gate=shared_gate)
        check_types("MoE", bool, router_fp32=router_fp32, score_bias=score_bias)
        check_types("MoE", bool, expert_scale=expert_scale, bitwise_invariance=bitwise_invariance)
        for name, eps in (("latent_norm_eps", latent_norm_eps), ("input_norm_eps", input_norm_eps)):
            check_optional("MoE", float, **{name: eps})
            if eps is not None and not 0 < eps < math.inf:
                raise ValueError(error_message("MoE", name, "be positive and finite", eps))
        if dtype not in (None, *FLOATS):
            raise TypeError(error_message("MoE", "dtype", "be float32, float16 or bfloat16", dtype))
        if shared_gate and not shared_intermediate_size:
            rule = "be False without a shared expert (shared_intermediate_size is 0)"
            raise ValueError(error_message("MoE", "shared_gate", rule, True))
        if weight_on_input and top_k != 1:
            raise ValueError(error_message("MoE", "top_k", "be 1 with weight_on_input", top_k))
        if latent_norm_eps and not latent_size:
            rule = "be None without latent experts (latent_size is 0)"
            raise ValueError(error_message("MoE", "latent_norm_eps", rule, latent_norm_eps))
        if hash_vocab_size and (score_bias or groups != 1):
            rule = "be 0 with score_bias or groups, which steer a choice that the table makes"
            raise ValueError(error_message("MoE", "hash_vocab_size", rule, hash_vocab_size))
        check_scale_format("MoE", scale_format)
        check_precision("MoE", precision)
        self.weight_on_input = weight_on_input
        self.top_k = top_k
        self.activation = activation
        self.shared_activation = shared_activation
        self.router_fp32 = router_fp32
        self.quantize_activations = quantize_activations
        self.scale_format = scale_format
        self.precision = precision
        self.bitwise_invariance = bitwise_invariance
        self._routing: dict[str, Any] = {
            "scoring": scoring,
            "renormalize": renormalize,
            "groups": groups,
            "top_groups": top_groups,
            "group_score": group_score,
            "scale": scale,
        }
        # Routing no tokens checks the settings before anything large is allocated.
        route(torch.empty(0, num_experts, device="cpu"), top_k, **self._routing)
        self._buffer: Any = None  # What experts() takes: this layer's end of a buffer, or None.
        self.local_experts = range(num_experts)
        width = latent_size or hidden_size  # Of the experts' rows.
        if group is not None or buffer is not None or max_tokens is not None:
            sizes = 0 if max_tokens is None else max_tokens, width, top_k, num_experts
            settings = Settings(*sizes, balance, timeout, copy_cost, transport, max_replicas)
            self._buffer, rank, ranks = join(group_of(group), max_tokens, buffer, settings)
            share = num_experts // ranks
            self.local_experts = range(rank * share, (rank + 1) * share)
        held = len(self.local_experts)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        halves, shared = 2 if activation.gated else 1, shared_intermediate_size
        self.router = nn.Linear(hidden_size, num_experts, router_bias, device=device, dtype=dtype)
        self.gate_up = parameter(held, halves * intermediate_size, width)
        self.down = parameter(held, width, intermediate_size)
        self.gate_up_bias = parameter(held, halves * intermediate_size) if bias else None
        self.down_bias = parameter(held, width) if bias else None
        shared_halves = 2 if (shared_activation or activation).gated else 1
        self.shared_gate_up = parameter(shared_halves * shared, hidden_size) if shared else None
        self.shared_down = parameter(hidden_size, shared) if shared else None
        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        if shared_gate:
            self.shared_gate = linear(hidden_size, 1)
        if latent_size:
            self.to_latent = linear(hidden_size, latent_size)
            self.from_latent = linear(latent_size, hidden_size)
        norm = partial(nn.RMSNorm, device=device, dtype=dtype)
        if latent_norm_eps:
            self.latent_norm = norm(latent_size, latent_norm_eps)
        if input_norm_eps:
            self.router_norm = norm(hidden_size, input_norm_eps)
            self.input_norm = norm(hidden_size, input_norm_eps)
        if expert_scale:
            self.expert_scale = parameter(num_experts)
        if hash_vocab_size:
            table = torch.empty(hash_vocab_size, top_k, device=device, dtype=torch.int64)
            self.register_buffer("hash_table", table)
        steering = torch.empty(num_experts, device=device, dtype=torch.float32)
        self.register_buffer("score_bias", steering if score_bias else None)
        self.reset_parameters()
        watch_for_peft()
        if self._buffer is not None:
            group = self._buffer._group if group is None else group
            shard_experts(self, group, self.local_experts, num_experts, _SPLIT_NAMES)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        layer: int = 0,
        *,
        revision: str | None = None,
        quantize_activations: bool | None = None,
        group: Any = None,
        max_tokens: int | None = None,
        balance: str = "auto",
        timeout: float | None = None,
        copy_cost: int | None = None,
        transport: str = "auto",
        max_replicas: int | None = None,
        buffer: Buffer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Loads one layer of a safetensors checkpoint, downloading only the shards that hold it.

        Quantised matrices stay packed. transformers is not needed, and no pickle is loaded.

        Args:
            folder_or_hub_id: A folder with config.json, or a model on the Hugging Face Hub.
            layer: Its index among all the model's layers, dense ones included.
            revision: A branch, tag or commit on the Hub.
            quantize_activations: By default, on if the checkpoint asks for fp8 in groups of 128,
                or with static scales.
            group: As for the constructor. Each rank reads only its own experts.
            max_tokens: As for the constructor.
            balance: As for the constructor.
            timeout: As for the constructor.
            copy_cost: As for the constructor.
            transport: As for the constructor.
            max_replicas: As for the constructor.
            buffer: As for the constructor.
            device: By default, PyTorch's default device.
            dtype: By default, the type of the checkpoint's experts or, if they are quantised, of
                its model.
        """
        check_type("MoE.from_pretrained", "layer", layer, int)
        check_optional("MoE.from_pretrained", str, revision=revision)
        device = torch.empty(0, device=device).device  # A bad one fails before any download.
        source = LayerSource(Checkpoint(folder_or_hub_id, revision), layer)
        module = cls(
            **source.settings,
            quantize_activations=False if quantize_activations is None else quantize_activations,
            group=group,
            max_tokens=max_tokens,
            balance=balance,
            timeout=timeout,
            copy_cost=copy_cost,
            transport=transport,
            max_replicas=max_replicas,
            buffer=buffer,
            device="meta",
            dtype=dtype,
        )
        fill(module, source, device, dtype)
        if quantize_activations is None:
            module.quantize_activations = source.rounds_activations()
        return module

    def quantize(
        self,
        format: str,
        *,
        shared: bool = True,
        scale_rounding: str = "up",
        group_size: int | None = None,
        symmetric: bool = True,
    ) -> Self:
        """Replaces the matrices with frozen quantised ones, in place.

        It needs no other rank, and also works on the meta device. It clears ``precision``, which is
        for master weights.

        Args:
            format: As for ``evenmoe.quantize``.
            shared: False leaves a shared expert as it is, and trainable.
            scale_rounding: As for ``evenmoe.quantize``.
            group_size: Likewise.
            symmetric: Likewise.

        Returns:
            The layer.
        """
        chosen = {n: m for n, m in self._matrices().items() if shared or n in families.PER_EXPERT}
        for name, matrices in chosen.items():
            if isinstance(matrices, QuantizedTensor):
                raise TypeError(error_message("MoE.quantize", name, "hold floats", matrices.format))
        # All before any is replaced, since a format may refuse one's shape.
        packed = {
            name: quantize(
                stacked(matrices),
                format,
                scale_rounding=scale_rounding,
                group_size=group_size,
                symmetric=symmetric,
            )
            for name, matrices in chosen.items()
        }
        for name, matrices in packed.items():
            self._hold(name, matrices)
        self.precision = None
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, QuantizedTensor) and name in families.MATRICES:
            old, sharding = getattr(self, name), sharding_of(self)
            if sharding is not None and name in sharding.names:
                old, value = own_experts(old), sharding.part_of(value)
            self._hold(name, checked_matrices(name, value, old))
            return
        if name in vars(self).get("_packed", ()):
            check_type("MoE", name, value, nn.Parameter)
            self._drop(name)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Matrices are drawn as ``nn.Linear`` draws them; the experts' biases are zero.

        Norms and ``expert_scale`` start at 1, and a hash table deals the experts out in turn.
        Ranks that are seeded alike get the same router and shared expert, but different experts.
        """
        reset(self)

    def route(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Runs the router alone.

        Args:
            x: ``[..., H]``, which holds T tokens.
            token_ids: As for ``forward``.

        Returns:
            The weights (float32) and the ids (int32) of each token's picks, both ``[T, K]``.
        """
        return self._route(x, token_ids)[1:]

    def forward(
        self, x: Tensor, token_ids: Tensor | None = None, *, return_load: bool = False
    ) -> Tensor | tuple[Tensor, Load]:
        """Routes the tokens, and sums the outputs of their experts.

        Args:
            x: ``[..., H]``, of the layer's type unless autocast is on.
            token_ids: ``[...]``, int32 or int64. Only a layer with a hash table reads them. One
                outside the table marks padding, whose routing weights are 0.
            return_load: Also return a named tuple, computed without waiting for the GPU. Its
                ``counts`` (``[E]``, int64) are how many tokens picked each expert. Its ``loss``
                (float32) is ``E * sum((count / T) * mean probability)``, as in transformers'
                Mixtral: K for an even load and 0 for no tokens. Other scores are first divided by
                their sum over all experts. Rows of padding are not counted, and across ranks it
                covers this rank's tokens.

        Returns:
            A tensor of x's shape, or that and the load.
        """
        try:
            logits, weights, ids = self._route(x, token_ids)
            is_cast = self._follows_input() and self.precision is None
            arguments = self._expert_arguments(x.dtype if is_cast else None)
            arguments |= lora_arguments(self, "gate_up", "down")
            rows, is_latent = x.reshape(-1, x.shape[-1]), "to_latent" in self._modules
            if "input_norm" in self._modules:
                rows = normalized(self.input_norm, rows)
            inputs = self._dense(self.to_latent)(finite(rows)) if is_latent else rows
            if self.weight_on_input:
                inputs, weights = weighted_input(inputs, weights)
        except BaseException as error:
            if self._buffer is not None:
                self._buffer._refuse(error)
            raise
        y = experts(inputs, ids, weights, **arguments, buffer=self._buffer)
        if "latent_norm" in self._modules:
            y = normalized(self.latent_norm, y)
        if is_latent:
            y = self._dense(self.from_latent)(y)
        gate_up, down = self.shared_gate_up, self.shared_down
        if gate_up is not None and down is not None:
            gate = self._dense(self.shared_gate) if "shared_gate" in self._modules else None
            y = y + experts(
                rows,
                torch.zeros_like(ids[:, :1]),
                shared_weights(rows, gate),
                stacked(gate_up),
                stacked(down),
                activation=self.shared_activation or self.activation,
                quantize_activations=self.quantize_activations and "shared_down" in self._packed,
                scale_format=self.scale_format,
                precision=self.precision,
                bitwise_invariance=self.bitwise_invariance,
                **lora_arguments(self, "shared_gate_up", "shared_down"),
            )
        y = y.view(x.shape)
        return (y, load_of(logits, ids, self._routing["scoring"])) if return_load else y

    def _route(self, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the weights and the ids."""
        check_input(self, x)
        rows = x.reshape(-1, x.shape[-1])
        if "router_norm" in self._modules:
            rows = normalized(self.router_norm, rows) * self.router.in_features**-0.5
        router = partial(call_in_fp32, self.router) if self.router_fp32 else self.router
        logits = padded_call(self._dense(router), rows)
        if (table := self._buffers.get("hash_table")) is None:
            weights, ids = route(logits, self.top_k, bias=self.score_bias, **self._routing)
        else:
            tokens = checked_token_ids(token_ids, x)
            logits, weights, ids = route_by_table(logits, table, tokens, self._routing)
        if "expert_scale" in self._parameters:
            # Unlike indexing, an embedding sums its gradient in a fixed order.
            scales = nn.functional.embedding(ids, self.expert_scale.float()[:, None])
            weights = weights * scales[..., 0]
        return logits, weights, ids

    def _dense(self, part: Any) -> Any:
        return partial(call_invariantly, part) if self.bitwise_invariance else part

    def extra_repr(self) -> str:
        """The sizes, the activation, and the formats of quantised matrices."""
        hidden, count, inner = self.router.in_features, self.router.out_features, self.down.shape[2]
        shared = "" if self.shared_down is None else f", shared={self.shared_down.shape[-1]}"
        here = "" if self._buffer is None else f" ({self.local_experts} here)"
        packed = "".join(f", {name}={spec.format}" for name, (spec, _) in self._packed.items())
        packed += ", quantize_activations=True" if self.quantize_activations else ""
        packed += f", precision={self.precision}" if self.precision else ""
        sizes = f"H={hidden}, I={inner}, E={count}{here}, K={self.top_k}{shared}"
        return f"{sizes}, {self.activation}{packed}"

    @property
    def _dtype(self) -> torch.dtype:
        """That of the layer's input and output."""
        if "down" not in self._packed:
            return self.down.dtype  # type: ignore[no-any-return]
        return self._input_dtype or self.router.weight.dtype

    def _matrices(self) -> dict[str, Any]:
        return {n: m for n in families.MATRICES if (m := getattr(self, n)) is not None}

    def _follows_input(self) -> bool:
        """FSDP2's mixed precision casts the input, but not experts that it leaves alone."""
        return "_is_fsdp_managed_module" in self.__dict__ and is_dtensor(self.down)

    def _expert_arguments(self, dtype: torch.dtype | None = None) -> dict[str, Any]:
        arguments = {name: getattr(self, name) for name in _EXPERT_ARGUMENTS}
        if self._buffer is not None:
            arguments |= {n: own_experts(arguments[n], dtype) for n in families.PER_EXPERT}
        return arguments

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting the layer must not round the score bias, or tokens would pick other experts."""
        before = self.router.weight.device, self.router.weight.dtype
        super()._apply(sparing(fn, [self.score_bias]), recurse)
        if self._input_dtype is not None:
            self._input_dtype = fn(self.router.weight.new_empty(0, dtype=self._input_dtype)).dtype
        after = self.router.weight.device, self.router.weight.dtype
        moved = before[0].type != "meta" and before != after
        if moved and self._buffer is not None:
            self._buffer.release()
        return self


describe_with(partial(describe, MoE))
