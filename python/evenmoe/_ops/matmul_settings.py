"""How the general matmul scales its numbers, and how it is launched."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from evenmoe._torch.errors import InapplicableError
from evenmoe._torch.library import check_type, error_message


@dataclass(frozen=True, eq=False, kw_only=True)
class Precision:
    """The scales and the output type of ``grouped_matmul``. A value is its element times its scale.

    Scales are float32 tensors on the operands' device, with one element unless said otherwise.

    Attributes:
        x_scale: For an x that is a plain fp8 tensor.
        w_scale: For such a w; one, or one an expert.
        out_dtype: Any float type, fp8 included, or "mxfp8", with blocks along N. By default x's
            type; but "mxfp8" for an MX x, and bfloat16 for one whose rows have fp32 scales.
        expected_scale: The output holds each result times its inverse. Not for an MX output.
        actual_scale: Raised in place to ``amax / largest + 1e-30``, where amax is the largest
            magnitude before scaling (a scatter's rounded rows included) and largest is the type's.
            NaN counts as infinity. Zero it first. Not for an MX output.
        checksum: An int32 or float32, into whose bits those of the results are XORed.
        saturate_inf: Clamp to the type's largest value (65,472 for float16), as fp8 always does.
        acc_scale: Ignored: the accumulators are fp32.
    """

    x_scale: Tensor | None = None
    w_scale: Tensor | None = None
    out_dtype: torch.dtype | str | None = None
    expected_scale: Tensor | None = None
    actual_scale: Tensor | None = None
    checksum: Tensor | None = None
    saturate_inf: bool = False
    acc_scale: Tensor | float | None = None


@dataclass(frozen=True, kw_only=True)
class MatmulSettings:
    """How a matmul is launched, which changes no result beyond rounding. None lets evenmoe choose.

    The settings are those of ``grouped_matmul`` and ``grouped_mm``, and do not affect ``experts``.
    A call raises InapplicableError for those that it cannot follow. On the CPU, read threads for
    SMs.

    On a GPU a call uses the tuned kernels if they take its operands, its output has 16 bits and no
    scale, and it has no betas, no out_alpha and no setting but idle_sms and ``persistent=True``.
    Otherwise it uses a general kernel; on Hopper, force a Hopper kernel to learn why. Unless
    persistent or idle_sms is set, a kernel may put several blocks on an SM.

    Attributes:
        block_m: Rows in a tile: 16, 32, 64 or 128.
        block_k: Depth of a step: 32, 64 or 128.
        num_stages: Steps in flight on a GPU: 2 to 4, within 99 KiB of shared memory.
        epilogue_subtile: A tile is stored in 1, 2 or 4 subtiles of columns.
        persistent: A grid of min(SMs - idle_sms, tiles), or else a block a tile.
        idle_sms: SMs that a persistent grid leaves to other work; fewer than the device has.
        allow_tf32: Lets a GPU round float32 operands to TF32.
        split_k: Parts of the depth, accumulated apart and then added in order, in fp32. Any count;
            at most one part is launched for each 32 of K.
        fused_scatter: The matmul writes each row to its slot. Not with a split_k over 1.
        bitwise_invariance: A row's bits do not depend on the other rows: block_m is 128 unless set.
        kernel: "auto", or one that ``evenmoe info`` lists, but for the token kernel.
    """

    block_m: int | None = None
    block_k: int | None = None
    num_stages: int | None = None
    epilogue_subtile: int | None = None
    persistent: bool | None = None
    idle_sms: int = 0
    allow_tf32: bool = False
    split_k: int = 1
    fused_scatter: bool = False
    bitwise_invariance: bool = False
    kernel: str = "auto"

    def __post_init__(self) -> None:
        for name, kind in _KINDS.items():
            if (value := getattr(self, name)) is not None or name not in _CHOSEN:
                check_type("MatmulSettings", name, value, kind)
            if name in _SIZES and value == 0:  # Which the core would take for None.
                raise InapplicableError(
                    error_message("MatmulSettings", name, "be positive or None", 0)
                )


_SIZES = ("block_m", "block_k", "num_stages", "epilogue_subtile")
_CHOSEN = (*_SIZES, "persistent")
_KINDS: dict[str, type] = {
    **dict.fromkeys((*_SIZES, "idle_sms", "split_k"), int),
    **dict.fromkeys(("persistent", "allow_tf32", "fused_scatter", "bitwise_invariance"), bool),
    "kernel": str,
}

SETTINGS = (
    "int block_m, int block_k, int num_stages, int epilogue_subtile, bool? persistent,"
    " int idle_sms, bool allow_tf32, int split_k, bool fused_scatter, bool bitwise_invariance,"
    " str kernel"
)

_defaults = MatmulSettings()


def matmul_settings() -> MatmulSettings:
    """Returns the settings that a matmul uses when it is given none."""
    return _defaults


def set_matmul_settings(**changes: Any) -> None:
    """Changes these fields of ``matmul_settings()``, for the whole process."""
    global _defaults
    _defaults = replace(_defaults, **changes)


def reset_matmul_settings() -> None:
    """Returns ``matmul_settings()`` to ``MatmulSettings()``."""
    global _defaults
    _defaults = MatmulSettings()


def flat_settings(operation: str, settings: MatmulSettings | None) -> tuple[Any, ...]:
    """In the order of SETTINGS."""
    s = _defaults if settings is None else settings
    check_type(operation, "settings", s, MatmulSettings)
    sizes = (s.block_m or 0, s.block_k or 0, s.num_stages or 0, s.epilogue_subtile or 0)
    launch = (s.persistent, s.idle_sms, s.allow_tf32, s.split_k, s.fused_scatter)
    return *sizes, *launch, s.bitwise_invariance, s.kernel
