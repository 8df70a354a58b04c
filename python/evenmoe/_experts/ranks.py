"""What lets one kernel serve a single device and the ranks of a buffer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from evenmoe import _core
from evenmoe._experts.request import FIELDS, Request, schema_of, unflatten
from evenmoe._torch.library import define, error_message, stream_of
from evenmoe.ep._endpoint import BufferSource, source_named

_REST = len(FIELDS)


class Peers(NamedTuple):
    """What the core takes to run a pass across ranks."""

    buffer: _core.Buffer
    identity: tuple[int, int]  # Of the layer and its copy, which the ranks compare.
    stamp: Tensor | None  # By which a backward pass names its forward pass.
    trained: bool  # The slot pool must have room for gradients.


def peers_and_stream(
    source: BufferSource | None,
    x: Tensor,
    gate_up: Tensor | None,
    stamp: Tensor | None = None,
    trained: bool = False,
) -> tuple[Peers | None, tuple[int, int]]:
    if source is None:
        return None, stream_of(x)
    buffer = source._buffer_for(x)
    return Peers(buffer._core, source._identity(gate_up), stamp, trained), buffer._streams.current()


def refuse_range(request: Request, source: BufferSource, when: str, why: str) -> None:
    sizes = source._buffer_for(request.x)._sizes
    if request.gate_up.weights.shape[:1] == (sizes.E + sizes.B,):
        rule = f"hold this rank's {sizes.E // sizes.R} experts {when}"
        raise ValueError(
            error_message("experts", "gate_up", rule, f"an [E + B] range, which {why}")
        )


def define_op(
    name: str,
    arguments: str,
    results: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    *,
    across_ranks: bool = False,
) -> Callable[..., Any]:
    """Registers an op that takes a flattened Request and then ``arguments``.

    Both functions get the request and those arguments. Across ranks the op also takes a buffer's
    handle, last, and the kernel gets what that names as ``source``. Such an op meets its peers, so
    it is ordered, and cannot write to its arguments.
    """
    rest = slice(_REST, -1 if across_ranks else None)

    def on_one_device(*values: Any) -> Any:
        return kernel(unflatten(values), *values[rest])

    def on_all_ranks(*values: Any) -> Any:
        source = source_named(values[-1])
        try:
            return kernel(unflatten(values), *values[rest], source=source)
        except BaseException as error:
            source._refuse(error)  # Compiled code has no caller that would tell the peers.
            raise

    listed = filter(None, (schema_of(Request), arguments, "SymInt buffer" if across_ranks else ""))
    return define(
        f"{name}({', '.join(listed)}) -> {results}",
        on_all_ranks if across_ranks else on_one_device,
        None if fake is None else lambda *values: fake(unflatten(values), *values[rest]),
        ordered=across_ranks,
    )
