"""Where checkpoints keep an MoE layer's tensors, and how they are read."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from evenmoe import _families, _schemes
from evenmoe._checkpoint import LOADING, Checkpoint, load_complaint
from evenmoe._families import FLOATS, PER_EXPERT
from evenmoe._quantized import QuantizedTensor

# Where each of MoE's tensors may be, relative to the layer's MoE block ("^": to the layer). An
# alternative is one tensor, or several that are concatenated; "{e}" is repeated for each expert.
_BLOCKS = ("mlp.", "block_sparse_moe.")
_PLACES = {
    "router.weight": [["gate.weight"], ["router.weight"], ["router.layer.weight"]],
    "router.bias": [["router.bias"]],
    "score_bias": [["gate.e_score_correction_bias"]],
    "gate_up": [
        ["experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight"],
        ["experts.{e}.w1.weight", "experts.{e}.w3.weight"],
        ["experts.gate_up_proj"],
        ["input_linear.weight"],
    ],
    "down": [
        ["experts.{e}.down_proj.weight"],
        ["experts.{e}.w2.weight"],
        ["experts.down_proj"],
        ["output_linear.weight"],
    ],
    "gate_up_bias": [["experts.gate_up_proj_bias"]],
    "down_bias": [["experts.down_proj_bias"]],
    "shared_gate_up": [
        ["shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"],
        ["^shared_mlp.input_linear.weight"],
    ],
    "shared_down": [["shared_experts.down_proj.weight"], ["^shared_mlp.output_linear.weight"]],
}


class LayerSource:
    """One MoE layer of a checkpoint: MoE's constructor arguments, and its tensors."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        config = checkpoint.config
        self.settings = _families.settings_of(config)
        self.method = _schemes.method_of(LOADING, config)
        layers = _families.layers_of(config)
        if not 0 <= layer < layers:
            raise ValueError(load_complaint("layer", f"be from 0 to {layers - 1}", layer))

        self._checkpoint = checkpoint
        self._transposed = config["model_type"] == "gpt_oss"
        self._layer = f"model.layers.{layer}."
        block = self._find_block(layer)
        if block is None:
            sparse = next((index for index in range(layers) if self._find_block(index)), None)
            hint = (
                "no layer has a router" if sparse is None else f"the first with experts is {sparse}"
            )
            raise ValueError(
                load_complaint("layer", "have experts", f"{layer}, which is dense; {hint}")
            )
        self._block = block

    def dtype(self, expert: int) -> torch.dtype:
        """That of the experts or, if they are quantised, of the model."""
        config = self._checkpoint.config
        if not self.is_quantized("down"):
            return self._float_type(self._names("down")[0].format(e=expert))
        named = f"torch.{config.get('dtype') or config.get('torch_dtype')}"
        stated = next((dtype for dtype in FLOATS if str(dtype) == named), None)
        return stated or self._float_type(self._names("router.weight")[0])

    def is_quantized(self, key: str) -> bool:
        """By the tensors, since configs do not list all that is left out. Opens no shard."""
        if self.method is None:
            return False
        name = self._names(key)[0].format(e=0)
        marks = ("_blocks", "_scales") if self.method == "mxfp4" else ("_scale_inv",)
        return any(name + mark in self._checkpoint for mark in marks)

    def fill(self, state: dict[str, Tensor], experts: range) -> None:
        """Reads these experts alone, tensor by tensor: the layer is never in memory twice."""
        for key, whole in state.items():
            turned = self._transposed and key in ("gate_up", "down")
            for name, part, rows in self._parts(key, whole.mT if turned else whole, experts):
                self._float_type(name)
                shape, found = self._saved_shape(part, rows), self._checkpoint.header(name).shape
                if found != shape:
                    rule = f"have shape {shape} as config.json says"
                    raise ValueError(load_complaint(name, rule, found))
                part.copy_(self._checkpoint.tensor(name, rows))

    def quantized(
        self, key: str, shape: Sequence[int], experts: range, device: torch.device | str
    ) -> QuantizedTensor:
        """A stack of matrices of this shape, or a stack of one. Its elements are only copied."""

        def read(suffix: str, size: Sequence[int], *types: torch.dtype) -> Tensor:
            whole = torch.empty(size, dtype=types[0], device=device)
            for name, part, rows in self._parts(key, whole, experts):
                found = self._checkpoint.header(name + suffix)
                _schemes.check(LOADING, name + suffix, found, types, self._saved_shape(part, rows))
                part.copy_(self._checkpoint.tensor(name + suffix, rows))
            return whole if len(shape) == 3 else whole[None]

        names = self._names(key)
        if self.method == "mxfp4":
            if shape[-1] % _schemes.MX_BLOCK:
                rule = f"have rows of whole blocks of {_schemes.MX_BLOCK}"
                raise ValueError(load_complaint(names[0], rule, f"{shape[-1]} in config.json"))
            blocks, scales = _schemes.mx_shapes(shape)
            data = read("_blocks", blocks, torch.uint8).flatten(2)
            return QuantizedTensor(data, read("_scales", scales, torch.uint8), "mxfp4")
        parts = len(names)
        if names[0].endswith("gate_up_proj"):  # transformers stacks what it loaded apart.
            _schemes.check_unambiguous(LOADING, names[0], shape)
            found = self._checkpoint.header(names[0] + "_scale_inv").shape
            parts = 2 if found[1:] == _schemes.scales_shape(shape, 2)[1:] else 1
        data = read("", shape, torch.float8_e4m3fn)
        grid = read("_scale_inv", _schemes.scales_shape(shape, parts), *_schemes.SCALE_TYPES)
        return _schemes.block_fp8(data, grid, parts)

    def _find_block(self, layer: int) -> str | None:
        for block in (f"model.layers.{layer}.{block}" for block in _BLOCKS):
            if any(block + name in self._checkpoint for (name,) in _PLACES["router.weight"]):
                return block
        return None

    def _names(self, key: str) -> list[str]:
        alternatives = [
            [self._layer + name[1:] if name[0] == "^" else self._block + name for name in names]
            for names in _PLACES[key]
        ]
        for names in alternatives:
            first = names[0].format(e=0)
            if any(first + suffix in self._checkpoint for suffix in ("", "_blocks", "_scales")):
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
            for name, part in zip(names, matrix.chunk(len(names)), strict=True):
                yield name.format(e=expert), part, rows

    def _saved_shape(self, part: Tensor, rows: slice | None) -> list[int]:
        return list(part.shape) if rows is None else [self.settings["num_experts"], *part.shape[1:]]

    def _float_type(self, name: str) -> torch.dtype:
        dtype = self._checkpoint.header(name).dtype
        if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
            rule = "be unquantised float32, float16 or bfloat16"
            scales = f", or have {name}_scale_inv beside it" if self.method == "fp8" else ""
            raise TypeError(load_complaint(name, rule + scales, dtype))
        return dtype
