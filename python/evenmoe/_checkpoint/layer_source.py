"""Checks and reads the tensors of one MoE layer of a checkpoint."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from evenmoe._checkpoint import families, matching, schemes
from evenmoe._checkpoint.families import PER_EXPERT
from evenmoe._checkpoint.headers import FLOATS, check_tensor
from evenmoe._checkpoint.messages import LOADING, load_error, shown
from evenmoe._checkpoint.places import BLOCKS, PLACES, STEMS, places_for
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._checkpoint.stack import EXPERT, Stack
from evenmoe._quant.tensor import QuantizedTensor

_SIZE_KEYS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "shared_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
)
# The endings of tensors that would change the output by their absence.
_NEEDED = ("weight", "bias", "_packed", "_zero_point", "g_idx", "_scale", "_lora_a")


class LayerSource:
    """One MoE layer of a checkpoint: MoE's constructor arguments, and its tensors."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        config = checkpoint.config
        self.settings = families.settings_of(config, layer)
        family = families.family_of(config)
        fields = {key: config.get(key) for key in ("quantization_config", "expert_dtype")}
        fields["model_type"] = family
        self._scheme = schemes.scheme_in(LOADING, fields)
        layers = families.layers_of(config)

        self._checkpoint = checkpoint
        self._scheme = self._scheme or schemes.scheme_beside(checkpoint)
        if self._scheme is not None:
            self.settings["scale_format"] = self._scheme.scale_format
        self._stacks: dict[str, Stack] = {}
        self._transposed = families.FAMILIES[family].transposed
        self._places = places_for(self.settings["activation"])
        self._stem = next((stem for stem in STEMS if any(checkpoint.names(stem))), STEMS[0])
        self._layer = f"{self._stem}{layer}."
        block = self._find_block(layer)
        if block is None:
            raise ValueError(self._why_no_router(layer, layers))
        self._block = block

    def dtype(self, expert: int) -> torch.dtype:
        """That of the experts or, if they are quantised, of the model."""
        config = self._checkpoint.config
        if not self.is_quantized("down"):
            return self._float_type(self._names("down")[0].format(e=expert))
        named = "torch." + str(config.get("dtype")).lower().removeprefix("torch.")
        stated = next((dtype for dtype in FLOATS if str(dtype) == named), None)
        return stated or self.router_dtype()

    def router_dtype(self) -> torch.dtype:
        if self.is_quantized("router.weight"):
            return torch.float32
        return self._float_type(self._names("router.weight")[0])

    def is_quantized(self, key: str) -> bool:
        """By the tensors, since configs do not list all that is left out. Opens no shard."""
        name = self._names(key)[0].format(e=0)
        return self._scheme is not None and matching.is_marked(self._checkpoint, self._scheme, name)

    def rounds_activations(self) -> bool:
        """Whether the checkpoint asks for ``quantize_activations``. It has been checked."""
        used = (stack.encoding for key, stack in self._stacks.items() if key in families.MATRICES)
        return self._scheme is not None and "gate_up" in self._stacks and self._scheme.rounds(used)

    def check(self, state: dict[str, Tensor], experts: range) -> None:
        """Holds the headers against a layer on the meta device, before any memory is taken."""
        # The router comes first, since it shows a wrong E best.
        for key, whole in ({"router.weight": state["router.weight"]} | state).items():
            if key.endswith((*families.MATRICES, ".weight")) and self.is_quantized(key):
                self._stacks[key] = self._find_stack(key, whole.shape, experts)
            else:
                self.fill({key: whole}, experts)
        self._check_nothing_is_left(state)
        families.check_fixed_keys(self._checkpoint.config)

    def fill(self, state: dict[str, Tensor], experts: range) -> None:
        """Reads these experts alone, tensor by tensor: the layer is never in memory twice."""
        for key, whole in state.items():
            if key in self._stacks:  # A small projection, which MoE keeps as floats.
                whole.copy_(self.quantized(key, experts, whole.device).dequantize()[0])
                continue
            saved = whole.mT if self._is_transposed(key) else whole
            for name, part, rows in self._parts(key, saved, experts):
                if whole.is_floating_point():
                    self._float_type(name)
                else:
                    header, types = self._checkpoint.header(name), (torch.int32, torch.int64)
                    check_tensor(LOADING, name, header, types, whole.shape)
                shape, found = self._saved_shape(part, rows), self._checkpoint.header(name).shape
                if found != shape:
                    sizes = self._checkpoint.config.describe(*_SIZE_KEYS)
                    rule = f"have shape {shape} as config.json says ({sizes})"
                    raise ValueError(load_error(name, rule, shown(found)))
                self._copy(part, name, rows)

    def quantized(self, key: str, experts: range, device: torch.device) -> QuantizedTensor:
        """A stack that has been checked; of one matrix, if it is not the experts'."""
        own = experts if key in PER_EXPERT else range(1)
        return self._stacks[key].read(self._checkpoint, own, device)[0]

    def _find_stack(self, key: str, shape: Sequence[int], experts: range) -> Stack:
        assert self._scheme is not None
        names = self._names(key)
        if self._is_transposed(key) and self._scheme.method != "mxfp4":
            rule = "be unquantised, or saved expert by expert"
            raise ValueError(load_error(names[0], rule, "a quantised [E, input, output] stack"))
        if key in PER_EXPERT:
            shape = [self.settings["num_experts"], *shape[1:]]
        own = experts if key in PER_EXPERT else range(1)
        return matching.find_stack(self._checkpoint, self._scheme, names, shape, own)

    def _is_transposed(self, key: str) -> bool:
        return self._transposed and key in ("gate_up", "down") and EXPERT not in self._names(key)[0]

    def _copy(self, part: Tensor, name: str, rows: slice | None) -> None:
        if part.is_meta:
            return
        if rows is None:
            part.copy_(self._checkpoint.tensor(name))
            return
        for expert, matrix in enumerate(part, rows.start):
            matrix.copy_(self._checkpoint.tensor(name, expert))

    def _check_nothing_is_left(self, keys: Iterable[str]) -> None:
        """A weight that the config has no place for would change the output by its absence."""
        patterns = [name for key in keys for name in self._names(key)]
        patterns += [name for each in self._stacks.values() for part in each.names for name in part]
        used = {name.format(e=e) for name in patterns for e in range(self.settings["num_experts"])}
        beside = (self._layer + name for name in ("shared_mlp.", "share_expert.", "experts."))
        for name in self._checkpoint.names((self._block, *beside)):
            if name.endswith(_NEEDED) and name not in used:
                said = self._checkpoint.config.describe("model_type", *_SIZE_KEYS)
                rule = f"have a place for {shown(name)}"
                raise ValueError(load_error("config.json", rule, said))

    def _why_no_router(self, layer: int, layers: int) -> str:
        checkpoint = self._checkpoint
        if not any(checkpoint.names(self._layer)):
            rule = f"hold {self._layer}*, since config.json has {layers} layers"
            return load_error(checkpoint.name, rule, "no such tensors")
        for block in (self._layer + block for block in BLOCKS):
            if any(checkpoint.names((block + "experts.", block + "input_linear."))):
                routers = " or ".join(name for (name,) in PLACES["router.weight"])
                rule = f"hold a router for the experts in {block}* ({routers})"
                return load_error(checkpoint.name, rule, "no such tensor")
        sparse = next((index for index in range(layers) if self._find_block(index)), None)
        hint = "no layer has a router" if sparse is None else f"the first with experts is {sparse}"
        return load_error("layer", "have experts", f"{layer}, which is dense; {hint}")

    def _find_block(self, layer: int) -> str | None:
        routers = PLACES["router.weight"]
        for block in (f"{self._stem}{layer}.{block}" for block in BLOCKS):
            if any(matching.holds(self._checkpoint, block + name) for (name,) in routers):
                return block
        return None

    def _names(self, key: str) -> list[str]:
        alternatives = [
            [self._layer + name[1:] if name[0] == "^" else self._block + name for name in names]
            for names in self._places[key]
        ]
        for names in alternatives:
            first = names[0].format(e=0)
            if matching.holds(self._checkpoint, first):
                return names
        return alternatives[0]  # Reading an absent one reports it.

    def _parts(
        self, key: str, whole: Tensor, experts: range
    ) -> Iterator[tuple[str, Tensor, slice | None]]:
        """Each name, where it goes, and which of its rows if it stacks all the experts."""
        names = self._names(key)
        separate = EXPERT in names[0]
        rows = slice(experts.start, experts.stop) if key in PER_EXPERT and not separate else None
        for expert, matrix in enumerate(whole if separate else [whole], experts.start):
            for name, part in zip(names, matrix.chunk(len(names), 1 if rows else 0), strict=True):
                yield name.format(e=expert), part, rows

    def _saved_shape(self, part: Tensor, rows: slice | None) -> list[int]:
        return list(part.shape) if rows is None else [self.settings["num_experts"], *part.shape[1:]]

    def _float_type(self, name: str) -> torch.dtype:
        if name not in self._checkpoint:
            self._check_unmarked(name)
        dtype = self._checkpoint.header(name).dtype
        if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
            self._check_unmarked(name)
            rule = "be unquantised float32, float16 or bfloat16"
            if self._scheme is not None:
                rule += f", or have {self._scheme.encodings[0].fields[1].name_for(name)} beside it"
            raise TypeError(load_error(name, rule, dtype))
        return dtype

    def _check_unmarked(self, name: str) -> None:
        for scales, methods in matching.marks_of(self._checkpoint, name):
            if self._scheme is None or self._scheme.method not in methods:
                rule = f"have a quantization_config of {' or '.join(methods)} for {scales}"
                got = self._scheme.method if self._scheme else "none"
                raise ValueError(load_error("config.json", rule, got))
