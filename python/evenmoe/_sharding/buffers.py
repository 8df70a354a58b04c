"""The expert-parallel buffers of modules that are sharded over a group."""

from copy import deepcopy
from typing import Any, Self

from torch._compile import _disable_dynamo

from evenmoe._torch.library import check_type, error_message
from evenmoe._torch.limits import (
    MAX_EXPERTS,
    MAX_RANKS,
    MAX_ROWS,
    MAX_TOP_K_ACROSS_RANKS,
    check_limit,
)
from evenmoe.comm._teams import team_of, timeout_of
from evenmoe.ep._shared_buffers import Settings as Settings
from evenmoe.ep._shared_buffers import shared_buffers

_MIN_TOKENS = 64
_MAX_TIMEOUT = 1e9  # Seconds, as in the core.
_RANGES = {
    "max_tokens": (1, MAX_ROWS),
    "copy_cost": (0, MAX_ROWS),
    "max_replicas": (1, MAX_EXPERTS),
}


def rank_in(operation: str, group: Any) -> tuple[int, int]:
    """This rank, and the number of ranks."""
    team = team_of(group, operation)
    return team.rank, team.size


def check_buffer_settings(operation: str, settings: Settings, ranks: int | None = None) -> None:
    """What the buffer would refuse only at the layer's first call."""

    def require(holds: bool, argument: str, rule: str, got: object) -> None:
        if not holds:
            raise ValueError(error_message(operation, argument, rule, got))

    for name, (least, most) in _RANGES.items():
        if (size := getattr(settings, name)) is not None:
            check_type(operation, name, size, int)
            require(size >= least, name, f"be at least {least}", size)
            check_limit(operation, name, size, most, least)
    check_limit(operation, "top_k across ranks", settings.top_k, MAX_TOP_K_ACROSS_RANKS, 1)
    transports = "auto", "symmetric", "collective", "hierarchical", "fixed"
    choices = ("exact", "auto", "off"), transports
    for name, known in zip(("balance", "transport"), choices, strict=True):
        value = getattr(settings, name)
        require(value in known, name, f"be one of {', '.join(known)}", repr(value))
    if (replicas := settings.max_replicas) is not None:
        rule = "be left out unless balance is auto"
        require(settings.balance == "auto", "max_replicas", rule, replicas)
    if (timeout := settings.timeout) is not None:
        check_type(operation, "timeout", timeout, int if isinstance(timeout, int) else float)
        rule = f"be positive and at most {_MAX_TIMEOUT:g} seconds"
        require(0 < timeout <= _MAX_TIMEOUT, "timeout", rule, timeout)
    if ranks is None:
        return
    check_limit(operation, "the number of ranks", ranks, MAX_RANKS, 1)
    rule = f"be a multiple of the group's {ranks} ranks"
    require(settings.experts % ranks == 0, "num_experts", rule, settings.experts)
    rows = ranks * settings.capacity(ranks)
    rule = f"keep the rows of all ranks' buffers within {MAX_ROWS}"
    require(rows <= MAX_ROWS, "max_tokens", rule, f"{settings.max_tokens}, which needs {rows}")


class LayerBuffers:
    """Gives a model's modules of one shape an ``_evenmoe_buffer``, for ``experts(buffer=)``.

    With a ``max_tokens`` of 0 it grows. The ranks then gather their numbers of tokens on the host,
    once for each pass through the model. A pass begins whenever a module runs again, and at the
    module that ran first of all, since recomputation and pipelines run parts of passes in between.
    Either is at the same call on all ranks.
    """

    def __init__(self, operation: str, group: Any, settings: Settings) -> None:
        self._operation, self._group, self._settings = operation, group, settings
        self._has_run: dict[Any, bool] = {}
        self._first: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        empty = self._settings._replace(max_tokens=0)
        copy = memo[id(self)] = type(self)(self._operation, self._group, empty)
        for module in self._has_run:
            copy.add(deepcopy(module, memo))
        return copy

    def add(self, module: Any) -> None:
        self._has_run[module] = True
        if self._settings.max_tokens:
            vars(module)["_evenmoe_buffer"] = shared_buffers(self._group, self._settings)

    @_disable_dynamo  # Unlike the public one, it imports nothing yet.
    def fit(self, module: Any, tokens: int) -> None:
        """Before each call of a module whose buffer grows."""
        if self._first is None:
            self._first = module
        if self._has_run[module] or module is self._first:
            self._grow(tokens)
            self._has_run = dict.fromkeys(self._has_run, False)
        self._has_run[module] = True

    def _grow(self, tokens: int) -> None:
        team = team_of(self._group, self._operation)
        timeout = timeout_of(self._group, self._settings.timeout)
        # As exponents: a buffer holds a power of two, so that it seldom grows.
        own = (max(tokens, _MIN_TOKENS) - 1).bit_length()
        needed = 2 ** max(team.all_gather(bytes([own]), timeout))
        if needed > self._settings.max_tokens:
            settings = self._settings._replace(max_tokens=needed)
            check_buffer_settings(self._operation, settings, team.size)
            self._settings = settings
            for module in self._has_run:
                self.add(module)
