"""The exchange of tokens: plan, dispatch and combine."""

from typing import Any, Self

import torch
from torch import Tensor

from evenmoe._torch.library import error_message
from evenmoe.comm._ordering import RawStream
from evenmoe.ep._arguments import FLOATS, INTEGERS, Check, imported
from evenmoe.ep._endpoint import Views, on_all_ranks
from evenmoe.ep._plan import MoonEPCommPlan, core_plan, empty_plan, set_number, tensors_of
from evenmoe.ep._replicas import Replicas
from evenmoe.ep._streams import Event

_FP8_BLOCK = 128


class Buffer(Replicas):
    """One rank's end of the balanced exchange. Making it is collective.

    Each of R ranks owns ``E / R`` consecutive experts. ``dispatch`` sends every token to rows on
    the ranks that compute its experts, and ``combine`` sums the results back. To even out the load,
    a plan may give a rank replicas of another's experts. NvS is the number of rows on a rank.

    All ranks make the same calls in the same order, from any thread or stream; a call during
    another thread's is refused. On a GPU the calls only queue work, and can be captured in a graph.

    If the ranks differ in their call, layer or plan, or one refuses its arguments, every rank
    raises once, and the buffer stays usable. On a GPU a later call raises, and the results are NaN.
    Likewise a bad argument here, other than ``group``, raises ValueError or TypeError on all ranks.

    Args:
        S: The most tokens on a rank.
        H: The width of a row.
        K: Picks a token, at most 32.
        E: Experts over all ranks.
        num_ep_ranks: R, the group's size.
        num_sms: SMs for traffic between ranks; 32 by default.
        token_padding: Each expert's rows are padded to a multiple of it.
        B: Slots for replicas of other ranks' experts; ``E / R`` by default.
        group: A process group, a ``comm.Team``, or None for the default process group.
        comm_stream_priority: Of the side stream that ``async_finish`` uses.
        enable_pdl: Use programmatic dependent launch.
        explicitly_destroy: Warn if the buffer is collected before ``destroy``.
        device: By default the current GPU, or the CPU if there is none.
        dtype: Of dispatched rows: a float type, float8_e4m3fn or float8_e5m2. With fp8, scales
            travel too and ``combine`` takes bfloat16.
        balance: "exact", "auto" (copy an expert only where that saves time) or "off".
        transport: "symmetric" (shared memory), "collective" (the group's messages: it waits for the
            GPU in every call, and cannot be captured), "hierarchical" (messages between hosts, and
            shared memory within each) or "auto": the first if the ranks can, and otherwise the
            second on GPUs and the third on the CPU. "fixed" is for decoding where ranks share no
            memory. Its messages always have room for S tokens, so over NCCL a graph can capture it.
            It serves only ``barrier``, and ``experts`` without gradients, and any error ends it.
        timeout: Seconds that a wait for a peer may last; by default the group's own time-out. Calls
            then raise ``PeerTimeoutError``.
        copy_cost: For "auto", the rows that a rank multiplies while the slowest link copies one
            expert; 1667, or 12000 for messages between hosts.
        local_groups: For matmuls over this rank's ``[E / R + B, ...]`` weights, with B at least
            ``E / R``. A plan then lists only the rank's experts and its slots, replicas take the
            slots by ascending expert, and NvS is a multiple of ``token_padding``.
        max_replicas: For "auto", in the place of B: no plan gives a rank more replicas. Below
            ``E / R`` this shrinks the pool, and NvS grows by the rows that may have to stay at
            home. A quarter of ``E / R`` about halves the memory for inference.
    """

    @on_all_ranks
    def plan(self, ids: Tensor) -> MoonEPCommPlan:
        """Makes the plan for this rank's ``[T, K]`` ids. One outside 0 to E - 1 is skipped."""
        check, _ = self._open("plan")
        ids = self._checked_ids(check, "ids", ids)
        plan = empty_plan(self._sizes, len(ids), self._device)
        set_number(plan, self._core.plan(ids, core_plan(plan), self._streams.current()))
        return plan

    @on_all_ranks
    def dispatch(
        self,
        hidden_sh: Tensor | tuple[Tensor, Tensor],
        route_weights_sk: Tensor | None = None,
        topk_experts_sk: Tensor | None = None,
        tokens_per_expert: Tensor | None = None,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        inter_rank_sync: bool = True,
        zero_copy: bool = False,
        router_weights_zero_copy: bool = False,
    ) -> tuple[Any, ...]:
        """Sends each token to its experts' rows, wherever the plan puts them. Padding is zeroed.

        Args:
            hidden_sh: ``[T, H]`` with T from 0 to S. Or a pair of fp8 rows and their float32
                scales, ``[T, ceil(H / 128)]``: an fp8 buffer takes only that, and any other takes
                it in float8_e4m3fn.
            route_weights_sk: ``[T, K]`` of any float type, to be sent along.
            topk_experts_sk: ``[T, K]`` ids, int32 or int64. One outside 0 to E - 1 is skipped.
            tokens_per_expert: ``[E]``, optional and never read: the planner counts for itself.
            plan: One to use again. The ids are then ignored.
            async_finish: Run on the side stream, and append an event to the result. Later calls on
                the buffer wait for it by themselves. On the CPU the event is already complete.
            inter_rank_sync: With a plan, first wait until no peer still uses its rows.
            zero_copy: Return the buffer's own rows, not a copy.
            router_weights_zero_copy: Likewise for the weights.

        Returns:
            The ``[NvS, H]`` rows (a pair for fp8), their float32 ``[NvS]`` weights or None,
            ``cu_seqlens`` (None if a plan was given), and the plan.
        """
        check, views = self._open("dispatch")
        x, scales = _checked_rows(check, views, hidden_sh)
        weights, ids = route_weights_sk, None
        if plan is not None:
            if check.plan(plan, self._sizes).tokens != len(x):
                raise check.error("hidden_sh", f"have the plan's {plan.tokens} tokens", len(x))
        elif topk_experts_sk is None:
            raise check.error("topk_experts_sk", "be given, or else a plan", None)
        else:
            ids = self._checked_ids(check, "topk_experts_sk", topk_experts_sk, len(x))
            if tokens_per_expert is not None:
                check.tensor("tokens_per_expert", tokens_per_expert, INTEGERS, E=self._sizes.E)
            plan = empty_plan(self._sizes, len(x), self._device)
        if weights is not None:
            check.tensor("route_weights_sk", weights, FLOATS, T=len(x), K=self._sizes.K)

        if scales is not None and views.scales is None:
            fp8_rows = imported(self._core.fp8_rows())
            views = views._replace(dispatch_rows=fp8_rows, scales=imported(self._core.row_scales()))
        own = views.dispatch_rows, views.scales, None if weights is None else views.weights
        in_place = zero_copy, zero_copy, router_weights_zero_copy
        copies = [
            None if view is None or keep else torch.empty_like(view)
            for view, keep in zip(own, in_place, strict=True)
        ]

        def work(stream: RawStream) -> None:
            if ids is not None:
                set_number(plan, self._core.plan(ids, core_plan(plan), stream))
            wait = bool(inter_rank_sync) and ids is None  # Planning has waited already.
            self._core.dispatch(core_plan(plan), x, (scales, weights, *copies), wait, stream)

        used = [x, scales, weights, ids, *copies, *tensors_of(plan)]
        event = self._streams.run(work, used, async_finish)
        rows, row_scales, row_weights = (
            view if copy is None else copy for view, copy in zip(own, copies, strict=True)
        )
        hidden = rows if row_scales is None else (rows, row_scales)
        results = hidden, row_weights, None if ids is None else plan.cu_seqlens, plan
        return (*results, event) if async_finish else results

    @on_all_ranks
    def combine(
        self,
        plan: MoonEPCommPlan | None = None,
        hidden_nvsh: Tensor | None = None,
        route_weights_nvs: Tensor | None = None,
        async_finish: bool = False,
        inter_rank_sync: bool = True,
        *,
        zero_copy: bool = False,
        router_weights_zero_copy: bool = False,
        apply_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None, Event | None]:
        """Sums each token's rows in fp32: on each rank that has several, rounding, then over ranks.

        Args:
            plan: The one that dispatched the rows.
            hidden_nvsh: ``[NvS, H]``, contiguous.
            route_weights_nvs: ``[NvS]`` float32, to be gathered back to their picks.
            async_finish: As for ``dispatch``.
            inter_rank_sync: Wait before and after, until no peer reads this rank's rows.
            zero_copy: ``hidden_nvsh`` is ``hidden_nvsh_buffer_view``, which is then overwritten.
            router_weights_zero_copy: ``route_weights_nvs`` is ``router_weight_buffer_view``.
            apply_weights: Multiply each row by its weight, in fp32.

        Returns:
            The ``[T, H]`` sums, the ``[T, K]`` weights or None, and an event or None.
        """
        check, views = self._open("combine")
        plan = check.plan(plan, self._sizes)
        own, (capacity, width) = views.combine_rows, views.combine_rows.shape
        rows = check.tensor("hidden_nvsh", hidden_nvsh, [own.dtype], NvS=capacity, H=width)
        if zero_copy:
            check.alias("hidden_nvsh", rows, own, "hidden_nvsh_buffer_view", "zero_copy")
        weights, gathered = route_weights_nvs, None
        if weights is not None:
            check.tensor("route_weights_nvs", weights, [torch.float32], NvS=capacity)
            if router_weights_zero_copy:
                names = "router_weight_buffer_view", "router_weights_zero_copy"
                check.alias("route_weights_nvs", weights, views.weights, *names)
            gathered = weights.new_empty(plan.tokens, plan.K)
        elif apply_weights:
            raise check.error("route_weights_nvs", "be given, since apply_weights is set", None)
        out = rows.new_empty(plan.tokens, width)

        def work(stream: RawStream) -> None:
            options = bool(inter_rank_sync), bool(apply_weights)
            self._core.combine(core_plan(plan), rows, weights, out, gathered, *options, stream)

        used = [rows, weights, out, gathered, *tensors_of(plan)]
        return out, gathered, self._streams.run(work, used, async_finish)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model shares its buffer, as it would a process group."""
        return self

    def _buffer_for(self, x: Tensor) -> Self:
        return self

    def _checked_ids(
        self, check: Check, name: str, ids: Tensor, count: int | None = None
    ) -> Tensor:
        top_k = self._sizes.K
        if check.placed(name, ids).dim() == 1 and len(ids) % top_k == 0:
            ids = ids.unflatten(0, (len(ids) // top_k, top_k))  # As MoonEP takes them too.
        check.tensor(name, ids, INTEGERS, T=count, K=top_k)
        if ids.numel() > self._sizes.N:
            raise check.error(
                name,
                f"have at most S={self._sizes.N // top_k} tokens",
                f"{len(ids)}, which is over max_tokens",
            )
        return ids


def _checked_rows(check: Check, views: Views, hidden: Any) -> tuple[Tensor, Tensor | None]:
    dtype, width, scales = views.dispatch_rows.dtype, views.dispatch_rows.shape[1], None
    paired = isinstance(hidden, tuple) and len(hidden) == 2
    if paired:
        hidden, scales = hidden
        dtype = torch.float8_e4m3fn if views.scales is None else dtype
    elif views.scales is not None:
        rule = f"be a pair of rows and scales, since the buffer's dtype is {dtype}"
        raise TypeError(error_message("dispatch", "hidden_sh", rule, type(hidden).__name__))
    x = check.tensor("hidden_sh[0]" if paired else "hidden_sh", hidden, [dtype], T=None, H=width)
    check.contiguous_rows("hidden_sh", x)
    if paired:
        blocks = -(-width // _FP8_BLOCK)
        scales = check.tensor("hidden_sh[1]", scales, [torch.float32], T=len(x), blocks=blocks)
        if scales.stride(1) != 1:  # Matmul libraries keep their scales column by column.
            scales = scales.contiguous()
    return x, scales
