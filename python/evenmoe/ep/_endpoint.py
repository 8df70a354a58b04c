"""A buffer's set-up, memory and waits, and the handles by which ops find it.

An op takes no Python object, so it names its layer and buffer by a number.
"""

import itertools
import secrets
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.fx.experimental.sym_node import DynamicInt

from evenmoe import _core
from evenmoe._torch.argument_types import check_optional, check_types
from evenmoe._torch.library import error_message
from evenmoe.comm._errors import describe, is_reported, mark_reported
from evenmoe.comm._teams import checked_together, resolve_device, team_of, timeout_of, watch_device
from evenmoe.ep._arguments import FLOATS, FP8, Check, imported, type_name
from evenmoe.ep._plan import PlanSizes
from evenmoe.ep._streams import Streams

_GENERATION = 1_000_003  # Keeps the copies of a copy apart from its siblings.

_handles = itertools.count(2)  # The compiler takes 0 and 1 for constants.
_sources: "weakref.WeakValueDictionary[int, BufferSource]" = weakref.WeakValueDictionary()


class BufferSource(ABC):
    """A buffer, or what makes one when the op runs, which is never while it is being traced."""

    _capacity: int  # NvS, which tracing needs for the shape of the pre-activation.
    _group: Any  # A process group or a comm.Team.
    _team: _core.Team

    def __init__(self) -> None:
        handle = next(_handles)
        _sources[handle] = self
        self._handle: int = DynamicInt(handle)  # So that layers share their compiled code.

    @abstractmethod
    def _buffer_for(self, x: Tensor) -> "Endpoint": ...

    @abstractmethod
    def _tell_peers(self, cause: str) -> None:
        """That this rank does not make its call. It waits for none."""

    def _identity(self, gate_up: Tensor | None) -> tuple[int, int]:
        """The numbers of the layer and its copy, which the ranks compare."""
        return _core.unnamed_layer, 0

    def _refuse(self, error: BaseException) -> None:
        """This rank gives up its call for this error. Tells the peers, unless they know."""
        (_refuse_untraced if torch.compiler.is_compiling() else _refuse)(self, error)

    def release(self) -> None:  # noqa: B027
        """Is called when a layer moves to another device or type. A ``Buffer`` does nothing."""


def _refuse(source: BufferSource, error: BaseException) -> None:
    if not is_reported(error):
        with suppress(ValueError):  # Another thread is in a call, which the peers will match.
            source._tell_peers(describe(mark_reported(error)))


_refuse_untraced = _disable_dynamo(_refuse)  # Unlike the public one, it imports nothing yet.


class Layer(BufferSource):
    """One of the layers that share a buffer. The ranks compare its number in every call."""

    def __init__(self, source: BufferSource, number: int, copy: int = 0) -> None:
        super().__init__()
        self._source, self._number, self._copy = source, number, copy
        self._capacity, self._group, self._team = source._capacity, source._group, source._team
        self._copies = itertools.count(1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each layer counts its own copies, so one made on a single rank shifts no other's."""
        copy = (self._copy * _GENERATION + next(self._copies)) % 2**32
        return type(self)(self._source, self._number, copy)

    def _buffer_for(self, x: Tensor) -> "Endpoint":
        return self._source._buffer_for(x)

    def _tell_peers(self, cause: str) -> None:
        self._source._tell_peers(cause)

    def _identity(self, gate_up: Tensor | None) -> tuple[int, int]:
        return self._number, self._copy

    def release(self) -> None:
        self._source.release()


def source_named(handle: int) -> BufferSource:
    source = _sources.get(handle)
    if source is None:
        raise RuntimeError("experts: the buffer that this graph was traced with no longer exists")
    return source


class Views(NamedTuple):
    dispatch_rows: Tensor
    combine_rows: Tensor
    scales: Tensor | None
    weights: Tensor


_Method = TypeVar("_Method", bound=Callable[..., Any])


def on_all_ranks(method: _Method) -> _Method:
    """For a call that fails on the peers too if it fails here."""

    @wraps(method)
    def guarded(self: BufferSource, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            self._refuse(error)
            raise

    return cast(_Method, guarded)


class Endpoint(BufferSource):
    _views: Views | None = None

    def __init__(
        self,
        S: int,  # noqa: N803
        H: int,  # noqa: N803
        K: int,  # noqa: N803
        E: int,  # noqa: N803
        num_ep_ranks: int,
        num_sms: int | None = None,
        token_padding: int = 128,
        B: int | None = None,  # noqa: N803
        group: Any = None,
        comm_stream_priority: int = -1,
        enable_pdl: bool = True,
        explicitly_destroy: bool = False,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.bfloat16,
        balance: str = "exact",
        transport: str = "auto",
        timeout: float | None = None,
        copy_cost: int | None = None,
        local_groups: bool = False,
        max_replicas: int | None = None,
    ) -> None:
        super().__init__()
        team = team_of(group, "Buffer")
        with checked_together("Buffer", group, timeout):
            check_types("Buffer", int, S=S, H=H, K=K, E=E, num_ep_ranks=num_ep_ranks)
            check_types("Buffer", int, token_padding=token_padding)
            check_types("Buffer", int, comm_stream_priority=comm_stream_priority)
            check_optional("Buffer", int, num_sms=num_sms, B=B, copy_cost=copy_cost)
            check_optional("Buffer", int, max_replicas=max_replicas)
            check_types("Buffer", bool, enable_pdl=enable_pdl, local_groups=local_groups)
            check_types("Buffer", bool, explicitly_destroy=explicitly_destroy)
            check_types("Buffer", str, balance=balance, transport=transport)
            check_types("Buffer", torch.dtype, dtype=dtype)
            check_optional("Buffer", float, timeout=timeout)
            if dtype not in (*FLOATS, *FP8):
                rule = "be " + " or ".join(map(type_name, (*FLOATS, *FP8)))
                raise TypeError(error_message("Buffer", "dtype", rule, type_name(dtype)))
            device = resolve_device("Buffer", device)
            timeout = timeout_of(group, timeout, device)
            options = _core.BufferOptions(
                *((S, H, K, E, token_padding), B, type_name(dtype), device, balance, transport),
                *(copy_cost, max_replicas, timeout, num_sms, bool(enable_pdl)),
            )
            if local_groups:
                options.local_groups = True
            if num_ep_ranks != team.size:
                rule = f"be the group's size, {team.size}"
                raise ValueError(error_message("Buffer", "num_ep_ranks", rule, num_ep_ranks))

        self._explicitly_destroy = explicitly_destroy
        self._device, self._team, self._rank = device, team, team.rank
        self._layers = itertools.count()
        self._key = secrets.token_hex(8)  # A Parameter may be pickled with its numbers.
        self._group = torch.distributed.group.WORLD if group is None else group
        self._streams = Streams(device, int(comm_stream_priority))
        watch_device(group, device)
        self._core = core = _core.Buffer(team, options)
        groups = int(E) // (team.size if local_groups else 1) + core.slots
        self._sizes = PlanSizes(
            int(S) * int(K), team.size, int(E), core.slots, core.capacity, int(K), groups
        )
        self._capacity = core.capacity
        self._views = Views(
            imported(core.dispatch_rows()),
            imported(core.combine_rows()),
            imported(core.row_scales()) if dtype in FP8 else None,
            imported(core.row_weights()),
        )

    @property
    def hidden_nvsh_buffer_view(self) -> Tensor:
        """The buffer's own ``[NvS, H]`` rows, for ``zero_copy``. The next call overwrites them."""
        return self._open("hidden_nvsh_buffer_view")[1].combine_rows

    @property
    def router_weight_buffer_view(self) -> Tensor:
        """Those rows' float32 ``[NvS]`` weights, for ``router_weights_zero_copy``."""
        return self._open("router_weight_buffer_view")[1].weights

    @property
    def memory_bytes(self) -> int:
        """What this rank has allocated, slot pool included."""
        return 0 if self.destroyed else self._core.memory_bytes

    @property
    def transport(self) -> str:
        """The one in use: "symmetric", "collective", "hierarchical" or "fixed"."""
        return self._core.transport

    @property
    def destroyed(self) -> bool:
        """Whether ``destroy`` has run."""
        return self._views is None

    def for_layer(self) -> Layer:
        """A handle for one more layer to keep, and to pass to ``experts`` as its buffer.

        Ranks that run different layers then find out. All make theirs in the same order.
        """
        return Layer(self, next(self._layers))

    def barrier(self) -> None:
        """Later work on the current stream starts once every rank's earlier work is done."""
        self._open("barrier")
        self._core.barrier(self._streams.current())

    def synchronize(self) -> None:
        """Waits for this rank's work, and raises if a call was dropped or a peer lost."""
        self._open("synchronize")
        self._core.synchronize(self._streams.current())

    def destroy(self) -> None:
        """Collective: waits for the device and the ranks, then frees. Repeating it does nothing.

        Garbage collection frees the buffer too, and waits for no peer.
        """
        if not self.destroyed:
            try:
                self._core.destroy()
            finally:
                if self._core.destroyed:  # Unless another thread was using it.
                    self._views = None

    def __del__(self) -> None:
        if not self.destroyed and self._explicitly_destroy:
            message = "evenmoe.ep.Buffer was collected before destroy() was called"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _tell_peers(self, cause: str) -> None:
        if not self.destroyed:
            self._core.refuse(cause, self._streams.current())

    def _identity(self, gate_up: Tensor | None) -> tuple[int, int]:
        """A Parameter stands for its layer. Any other tensor may be a view or copy on one rank."""
        if not isinstance(gate_up, torch.nn.Parameter):
            return super()._identity(gate_up)
        numbers = vars(gate_up).setdefault("_evenmoe_layers", {})
        if (number := numbers.get(self._key)) is None:
            number = numbers[self._key] = next(self._layers)
        return number, 0

    def _open(self, operation: str) -> tuple[Check, Views]:
        if self._views is None:
            raise ValueError(error_message(operation, "the buffer", "be open", "a destroyed one"))
        return Check(operation, self._device), self._views
