"""One call of ``experts``, as the ops and the core take it.

The records below are the only description of it. The ops' schemas are made from their fields, and
the binding reads them in this order.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

from evenmoe._ops.activation import Activation, values_of
from evenmoe._quant.formats import FORMATS, scales_shape
from evenmoe._quant.tensor import QuantizedTensor
from evenmoe._torch.library import autocast, check_type, error_message


class Projection(NamedTuple):
    """One linear map of every expert."""

    weights: Tensor  # [E, N, K], or their quantised elements.
    scales: Tensor | None
    extra: Tensor | None  # Zero points or global scales.
    format: str  # "none" for floats.
    fast: list[int] | None  # What the fast layout holds, starting with N and K.
    input_scales: Tensor | None
    lora_a: Tensor | None  # [E, r, K], of x's type.
    lora_b: Tensor | None  # [E, N, r], times the adapter's scale.
    bias: Tensor | None

    @property
    def channels(self) -> int:
        """N. The core refuses weights for which this is 0."""
        if self.fast is not None:
            return self.fast[0]
        return self.weights.shape[1] if self.weights.dim() == 3 else 0


class Options(NamedTuple):
    """The fields of an Activation, and then keywords of ``experts``."""

    kind: str
    gated: bool
    interleaved: bool
    alpha: float
    limit: float | None
    up_offset: float
    gate_cap: float
    up_cap: float | None
    kernel: str
    quantize_activations: bool
    scale_format: str
    precision: str | None
    bitwise_invariance: bool
    # Rows that come as "fp8_row". The request's x then gives only their shape and a type.
    x_elements: Tensor | None
    x_scales: Tensor | None


class Request(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Projection
    down: Projection
    options: Options


_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[int] | None: "int[]?",
    str: "str",
    str | None: "str?",
    bool: "bool",
    float: "float",
    float | None: "float?",
}


def fields_of(record: type, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The names and types that an op's schema gives them, with nested records laid out flat."""
    for name, annotation in get_type_hints(record).items():
        if annotation in _SCHEMA_TYPES:
            yield (prefix + name).removesuffix("_weights"), _SCHEMA_TYPES[annotation]
        else:
            yield from fields_of(annotation, f"{name}_")


def schema_of(record: type) -> str:
    return ", ".join(f"{kind} {name}" for name, kind in fields_of(record))


FIELDS = tuple(name for name, _ in fields_of(Request))
TENSORS = tuple(name for name, kind in fields_of(Request) if kind.startswith("Tensor"))
PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")  # In the order of grad_buffers.
FACTORS = ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b")
LEARNED = (*PARAMETERS, *FACTORS)
GRADIENTS = ("x", "weights", *LEARNED)
_GATE_UP, _DOWN, _OPTIONS = map(FIELDS.index, ("gate_up", "down", "options_kind"))


def flatten(request: Request) -> tuple[Any, ...]:
    """The values of FIELDS."""
    x, ids, weights, gate_up, down, options = request
    return x, ids, weights, *gate_up, *down, *options


def unflatten(values: Sequence[Any]) -> Request:
    """Of an op's arguments, which start with FIELDS."""
    return Request(
        values[0],
        values[1],
        values[2],
        Projection(*values[_GATE_UP:_DOWN]),
        Projection(*values[_DOWN:_OPTIONS]),
        Options(*values[_OPTIONS : len(FIELDS)]),
    )


def resolved(request: Request) -> Request:
    """As the dispatcher would pass it on: without views that are negated lazily."""
    return unflatten([v.resolve_neg() if isinstance(v, Tensor) else v for v in flatten(request)])


def differentiable(request: Request) -> tuple[Any, ...]:
    """The values of GRADIENTS."""
    x, _, weights, gate_up, down, _ = request
    factors = gate_up.lora_a, gate_up.lora_b, down.lora_a, down.lora_b
    return x, weights, gate_up.weights, down.weights, gate_up.bias, down.bias, *factors


def request_values(
    tokens: tuple[Any, Tensor, Tensor],
    parameters: Sequence[Any],
    activation: Activation,
    keywords: tuple[str, bool, str, str | None, bool],
    out: Tensor | None,
) -> tuple[Any, ...]:
    """A Request in plain tuples, which is all that an eager call needs: records would slow it.

    ``parameters`` are PARAMETERS. Only what this must read is checked.
    """
    (x, ids, weights), (gate_up, down, gate_up_bias, down_bias) = tokens, parameters
    if not isinstance(activation, Activation):
        check_type("experts", "activation", activation, Activation)
    first, second = _parts("gate_up", gate_up, gate_up_bias), _parts("down", down, down_bias)
    rows: tuple[Any, Any] = None, None
    if isinstance(x, QuantizedTensor):
        x, rows = _quantized_rows(x, (out, gate_up, down))
    if out is None and torch._C._is_any_autocast_enabled():
        check_type("experts", "x", x, Tensor)
        if keywords[-2] is None:
            x, gate_up, down = autocast(x, first[0], second[0])
            first, second = (gate_up, *first[1:]), (down, *second[1:])
        else:  # Master weights are quantised as they are.
            (x,) = autocast(x)
    if keywords[-1] is True and isinstance(x, Tensor) and rows[0] is None:
        x = in_usual_strides(x)
    return x, ids, weights, first, second, values_of(activation) + keywords + rows


def in_usual_strides(x: Tensor) -> Tensor:
    """For bitwise_invariance: other strides may take a kernel that sums in another order."""
    usual = x.dim() != 2 or x.layout != torch.strided or x.stride() == (x.shape[1], 1)
    return x if usual else x.clone(memory_format=torch.contiguous_format)


def checked_request(values: tuple[Any, ...], across_ranks: bool) -> Request:
    """Names a value that the dispatcher would answer with a schema. The core checks the rest."""
    x, ids, weights, gate_up, down, options = values
    for name, tensor in (("x", x), ("ids", ids), ("weights", weights)):
        check_type("experts", name, tensor, Tensor)
    options = Options(*options)
    check_type("experts", "kernel", options.kernel, str)
    check_type("experts", "quantize_activations", options.quantize_activations, bool)
    check_type("experts", "scale_format", options.scale_format, str)
    check_type("experts", "bitwise_invariance", options.bitwise_invariance, bool)
    gate_up = _checked_projection("gate_up", gate_up, across_ranks)
    return Request(
        x, ids, weights, gate_up, _checked_projection("down", down, across_ranks), options
    )


def _checked_projection(name: str, parts: tuple[Any, ...], across_ranks: bool) -> Projection:
    weights, scales, *others, bias = parts
    check_type("experts", name, weights, Tensor)
    if bias is not None:
        check_type("experts", name + "_bias", bias, Tensor)
    if across_ranks and scales is not None and scales.shape[0] != weights.shape[0]:
        # One scale for all is this rank's own, so a replica needs a copy to take along.
        scales = scales.repeat(weights.shape[0])
    return Projection._make((weights, scales, *others, bias))


def _quantized_rows(
    x: QuantizedTensor, typed: Sequence[Any]
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """A stand-in without memory, of the first type among ``typed``; and the rows as "fp8_row"."""
    data, scales = x.data, x.scales
    known = (
        x._spec.format in ("fp8_row", "fp8_channel", "fp8") and data.dtype == torch.float8_e4m3fn
    )
    if not (known and len(x.shape) == 2 and x.axis == 1):
        rule = "be [T, H] in e4m3, as fp8_row, fp8_channel or fp8 along its last axis, if quantised"
        raise TypeError(error_message("experts", "x", rule, x))
    dtype = next((each.dtype for each in typed if isinstance(each, Tensor)), torch.bfloat16)
    stand_in = data.new_empty((), dtype=dtype).expand(x.shape)
    return stand_in, (data, scales.expand(scales_shape("fp8_row", x.shape)).contiguous())


def _parts(name: str, weights: Tensor | QuantizedTensor, bias: Tensor | None) -> tuple[Any, ...]:
    """Those of a Projection without an adapter."""
    if isinstance(weights, Tensor):
        return weights, None, None, "none", None, None, None, None, bias
    if not isinstance(weights, QuantizedTensor):
        rule = "be of type Tensor or QuantizedTensor"
        raise TypeError(error_message("experts", name, rule, type(weights).__name__))
    (data, scales, extra, inputs), (format, rank, axis, fast) = weights._stored, weights._spec
    if rank != 3:
        raise ValueError(error_message("experts", name, "have three axes", list(weights.shape)))
    if axis != 2:
        if not FORMATS[format].is_transposable:
            rule = f"have its {format} blocks along the last axis, which is summed over"
            raise ValueError(error_message("experts", name, rule, f"blocks along axis {axis}"))
        data, scales = weights.data, weights.scales
    contents = None if fast is None else list(fast)
    return data, scales, extra, format, contents, inputs, None, None, bias


def check_scale_format(operation: str, scale_format: object) -> None:
    """For callers that would not hear of it from the core, or only later."""
    if scale_format not in ("float32", "ue8m0"):
        rule = "be one of float32, ue8m0"
        raise ValueError(error_message(operation, "scale_format", rule, repr(scale_format)))
