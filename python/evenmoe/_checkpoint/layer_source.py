"""Checks and reads the tensors of one MoE layer of a checkpoint."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from evenmoe._checkpoint import compressed_tensors, families, schemes
from evenmoe._checkpoint.compressed_tensors import Encoding
from evenmoe._checkpoint.families import PER_EXPERT
from evenmoe._checkpoint.messages import LOADING, load_error, shown
from evenmoe._checkpoint.places import BLOCKS, PLACES, STEMS, places_for
from evenmoe._checkpoint.reader import Checkpoint
from evenmoe._checkpoint.schemes import FLOATS
from evenmoe._quant.formats import FORMATS, data_shape, scales_shape
from evenmoe._quant.tensor import QuantizedTensor

_SIZE_KEYS = (
    *("hidden_size", "intermediate_size", "moe_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "shared_intermediate_size"),
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
)
_MARKS = {
    "mxfp4": ("_blocks", "_scales"),
    "fp8": ("_scale_inv",),
    "mxfp8": ("_scale_inv",),
    compressed_tensors.METHOD: ("_scale",),
}
# The endings of tensors that would change the output by their absence.
_NEEDED = ("weight", "bias", "_packed", "_zero_point", "_g_idx", "_global_scale")


class LayerSource:
    """One MoE layer of a checkpoint: MoE's constructor arguments, and its tensors."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        config = checkpoint.config
        self.settings = families.settings_of(config, layer)
        family = families.family_of(config)
        fields = {key: config.get(key) for key in ("quantization_config", "expert_dtype")}
        fields["model_type"] = family
        self.method = schemes.method_of(LOADING, fields, "mxfp8", compressed_tensors.METHOD)
        self._encodings = [Encoding("mxfp8" if self.method == "mxfp8" else "fp8_block")]
        self.fp8_rows = self.method == "fp8"  # Whether quantised experts take fp8 activations.
        if self.method == compressed_tensors.METHOD:
            scheme = fields["quantization_config"]
            self._encodings, self.fp8_rows = compressed_tensors.read_scheme(scheme)
        elif self.method and schemes.has_ue8m0_scales(fields):
            self.settings["scale_format"] = "ue8m0"
        layers = families.layers_of(config)

        self._checkpoint = checkpoint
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
        return self._float_type(self._names("router.weight")[0])

    def is_quantized(self, key: str) -> bool:
        """By the tensors, since configs do not list all that is left out. Opens no shard."""
        if self.method is None:
            return False
        name = self._names(key)[0].format(e=0)
        return any(name + mark in self._checkpoint for mark in _MARKS[self.method])

    def check(self, state: dict[str, Tensor], experts: range) -> None:
        """Holds the headers against a layer on the meta device, before any memory is taken."""
        self.fill({"router.weight": state["router.weight"]}, experts)  # It shows a wrong E best.
        for key, whole in state.items():
            if key in families.MATRICES and self.is_quantized(key):
                self.quantized(key, whole.shape, experts, "meta")
            else:
                self.fill({key: whole}, experts)
        self._check_nothing_is_left(state)
        families.check_fixed_keys(self._checkpoint.config)

    def fill(self, state: dict[str, Tensor], experts: range) -> None:
        """Reads these experts alone, tensor by tensor: the layer is never in memory twice."""
        for key, whole in state.items():
            saved = whole.mT if self._is_transposed(key) else whole
            for name, part, rows in self._parts(key, saved, experts):
                if whole.is_floating_point():
                    self._float_type(name)
                else:
                    header, types = self._checkpoint.header(name), (torch.int32, torch.int64)
                    schemes.check_tensor(LOADING, name, header, types, whole.shape)
                shape, found = self._saved_shape(part, rows), self._checkpoint.header(name).shape
                if found != shape:
                    sizes = self._checkpoint.config.describe(*_SIZE_KEYS)
                    rule = f"have shape {shape} as config.json says ({sizes})"
                    raise ValueError(load_error(name, rule, shown(found)))
                self._copy(part, name, rows)

    def quantized(
        self, key: str, shape: Sequence[int], experts: range, device: torch.device | str
    ) -> QuantizedTensor:
        """A stack of matrices of this shape, or a stack of one. Its elements are only copied."""

        def read(suffix: str, size: Sequence[int], *types: torch.dtype) -> Tensor:
            whole = torch.empty(size, dtype=types[0], device=device)
            for name, part, rows in self._parts(key, whole, experts):
                found = self._checkpoint.header(name + suffix)
                saved = self._saved_shape(part, rows)
                schemes.check_tensor(LOADING, name + suffix, found, types, saved)
                self._copy(part, name + suffix, rows)
            return whole if len(shape) == 3 else whole[None]

        names = self._names(key)
        if self.method == "mxfp4":
            if shape[-1] % schemes.MX_BLOCK:
                rule = f"have rows of whole blocks of {schemes.MX_BLOCK}"
                raise ValueError(load_error(names[0], rule, f"{shape[-1]} in config.json"))
            blocks, scales = schemes.mx_shapes(shape)
            data = read("_blocks", blocks, torch.uint8).flatten(2)
            return QuantizedTensor(data, read("_scales", scales, torch.uint8), "mxfp4")
        if self._is_transposed(key):
            rule = "be unquantised, or saved expert by expert"
            raise ValueError(load_error(names[0], rule, "a quantised [E, input, output] stack"))
        parts, scales_suffix = len(names), _MARKS[str(self.method)][0]
        matrix = shape[-2] // parts, shape[-1]
        encoding = self._encoding(names[0].format(e=experts.start), scales_suffix, matrix)
        if encoding.format != "fp8_block":
            format, traits = encoding.format, FORMATS[encoding.format]
            data = read(encoding.suffix, data_shape(format, shape), traits.elements[0])
            types = [torch.uint8] if traits.is_mx else FLOATS
            if not encoding.per_tensor:
                grid = read(scales_suffix, scales_shape(format, shape), *types)
                return QuantizedTensor(data, grid, format)
            grid = read(scales_suffix, [*shape[:-2], parts], *types)
            rows = grid.repeat_interleave(shape[-2] // parts, dim=-1)
            return QuantizedTensor(data, rows[..., None], format)
        if names[0].endswith("gate_up_proj"):  # transformers stacks what it loaded apart.
            schemes.check_unambiguous(LOADING, names[0], shape)
            found = self._checkpoint.header(names[0] + scales_suffix).shape
            parts = 2 if found[1:] == schemes.scales_shape(shape, 2)[1:] else 1
        data = read("", shape, torch.float8_e4m3fn)
        grid = read(scales_suffix, schemes.scales_shape(shape, parts), *schemes.SCALE_TYPES)
        return schemes.block_fp8(data, grid, parts)

    def _is_transposed(self, key: str) -> bool:
        return self._transposed and key in ("gate_up", "down") and "{e}" not in self._names(key)[0]

    def _encoding(self, name: str, scales_suffix: str, matrix: Sequence[int]) -> Encoding:
        """The one that fits this matrix best. Reading it then reports what does not fit."""
        scales = self._checkpoint.header(name + scales_suffix)

        def fit(encoding: Encoding) -> tuple[bool, ...]:
            traits, data = FORMATS[encoding.format], name + encoding.suffix
            grid = [1] if encoding.per_tensor else scales_shape(encoding.format, matrix)
            return (
                data in self._checkpoint and self._checkpoint.header(data).dtype in traits.elements,
                (scales.dtype == torch.uint8) == traits.is_mx,
                list(scales.shape[-2:]) == grid,
            )

        return max(self._encodings, key=fit)

    def _copy(self, part: Tensor, name: str, rows: slice | None) -> None:
        if not part.is_meta:
            part.copy_(self._checkpoint.tensor(name, rows))

    def _check_nothing_is_left(self, keys: Iterable[str]) -> None:
        """A weight that the config has no place for would change the output by its absence."""
        patterns = [name for key in keys for name in self._names(key)]
        used = {name.format(e=e) for name in patterns for e in range(self.settings["num_experts"])}
        beside = self._layer + "shared_mlp.", self._layer + "share_expert."
        for name in self._checkpoint.names((self._block, *beside)):
            if name.endswith(_NEEDED) and name.removesuffix("_packed") not in used:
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
        for block in (f"{self._stem}{layer}.{block}" for block in BLOCKS):
            if any(block + name in self._checkpoint for (name,) in PLACES["router.weight"]):
                return block
        return None

    def _names(self, key: str) -> list[str]:
        alternatives = [
            [self._layer + name[1:] if name[0] == "^" else self._block + name for name in names]
            for names in self._places[key]
        ]
        for names in alternatives:
            first = names[0].format(e=0)
            suffixes = "", "_blocks", "_scales", "_packed"
            if any(first + suffix in self._checkpoint for suffix in suffixes):
                return names
        return alternatives[0]  # Reading an absent one reports it.

    def _parts(
        self, key: str, whole: Tensor, experts: range
    ) -> Iterator[tuple[str, Tensor, slice | None]]:
        """Each name, where it goes, and which of its rows if it stacks all the experts."""
        names = self._names(key)
        separate = "{e}" in names[0]
        rows = slice(experts.start, experts.stop) if key in PER_EXPERT and not separate else None
        for expert, matrix in enumerate(whole if separate else [whole], experts.start):
            for name, part in zip(names, matrix.chunk(len(names), 1 if rows else 0), strict=True):
                yield name.format(e=expert), part, rows

    def _saved_shape(self, part: Tensor, rows: slice | None) -> list[int]:
        return list(part.shape) if rows is None else [self.settings["num_experts"], *part.shape[1:]]

    def _float_type(self, name: str) -> torch.dtype:
        if self.method is None and name not in self._checkpoint:
            self._check_unmarked(name)
        dtype = self._checkpoint.header(name).dtype
        if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
            if self.method is None:
                self._check_unmarked(name)
            rule = "be unquantised float32, float16 or bfloat16"
            scales = f", or have {name}{_MARKS[self.method][0]} beside it" if self.method else ""
            raise TypeError(load_error(name, rule + scales, dtype))
        return dtype

    def _check_unmarked(self, name: str) -> None:
        for method, (mark, *_) in _MARKS.items():
            if name + mark in self._checkpoint:
                rule = f"have a quantization_config of {method} for {name}{mark}"
                raise ValueError(load_error("config.json", rule, "none"))
