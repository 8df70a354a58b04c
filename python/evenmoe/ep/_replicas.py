"""Copies of experts on other ranks: their weights go out, and their gradients come home."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from evenmoe._torch.library import error_message
from evenmoe.ep._arguments import Check, flattened, flattened_pair, imported, opaque, type_name
from evenmoe.ep._endpoint import Endpoint, on_all_ranks
from evenmoe.ep._plan import MoonEPCommPlan
from evenmoe.ep._streams import Event


class Replicas(Endpoint):
    @on_all_ranks
    def prefetch(
        self, plan: MoonEPCommPlan, tensors: Iterable[Tensor], async_finish: bool = False
    ) -> Event | None:
        """Fills this rank's slots in shared ranges with the experts that the plan gives it.

        Idle slots are left alone. It waits for no peer.

        Args:
            plan: Says which expert each slot holds.
            tensors: ``[E + B, ...]`` each, of any type, as from ``create_expert_range``.
            async_finish: Run on the side stream, and return an event.
        """
        check, _ = self._open("prefetch")
        table = check.plan(plan, self._sizes).experts_to_copy
        tensors = check.tensors("tensors", tensors)
        work = partial(self._core.prefetch, table, [opaque(t) for t in tensors])
        return self._streams.run(work, [table, *tensors], async_finish)

    @on_all_ranks
    def prefetch_weight(
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        full_gate_weight: Tensor | None = None,
        full_up_weight: Tensor | None = None,
        full_down_weight: Tensor | None = None,
        full_gate_scale: Tensor | None = None,
        full_up_scale: Tensor | None = None,
        full_down_scale: Tensor | None = None,
    ) -> Event | None:
        """MoonEP's form of ``prefetch``: three weights, and either three scales or none."""
        check, _ = self._open("prefetch_weight")
        plan = check.plan(plan, self._sizes)
        tensors = check.together(
            full_gate_weight=full_gate_weight,
            full_up_weight=full_up_weight,
            full_down_weight=full_down_weight,
        )
        if any(scale is not None for scale in (full_gate_scale, full_up_scale, full_down_scale)):
            tensors += check.together(
                full_gate_scale=full_gate_scale,
                full_up_scale=full_up_scale,
                full_down_scale=full_down_scale,
            )
        return self.prefetch(plan, tensors, async_finish)

    @on_all_ranks
    def push_experts(
        self,
        plan: MoonEPCommPlan,
        parameters: Iterable[Tensor],
        slots: Iterable[Tensor],
        async_finish: bool = False,
    ) -> Event | None:
        """Owners write their experts into the planned slots of your own pools, on whichever rank.

        Every rank waits for the others, before and after. Idle slots are left alone.

        Args:
            plan: Says which expert each slot holds.
            parameters: This rank's contiguous ``[E / R, ...]`` tensors, of any type.
            slots: For each of those, all ranks' slots as one ``[R, B, ...]`` view of shared memory,
                as from ``buffer.create_nvl_dist_tensor``. Each rank's are contiguous.
            async_finish: Run on the side stream, and return an event.
        """
        check, _ = self._open("push_experts")
        table = check.plan(plan, self._sizes).experts_to_copy
        parameters, slots = check.tensors("parameters", parameters), check.tensors("slots", slots)
        own, pools = _paired(check, "parameters", parameters, slots)
        work = partial(self._core.push_experts, table, [*map(opaque, own)], [*map(opaque, pools)])
        return self._streams.run(work, [table, *parameters, *slots], async_finish)

    @on_all_ranks
    def reduce_gradients(
        self,
        plan: MoonEPCommPlan,
        gradients: Iterable[Tensor],
        slots: Iterable[Tensor],
        async_finish: bool = False,
    ) -> Event | None:
        """Owners add the slots that hold their experts, by ascending rank and slot.

        Every rank first waits for the others, and at the end zeroes its own used slots.

        Args:
            plan: Says which expert each slot holds.
            gradients: Contiguous float32, ``[E + B, ...]`` or just this rank's ``[E / R, ...]``.
            slots: For each of those, all ranks' slots as one float32 ``[R, B, ...]``. Each rank's
                are contiguous.
            async_finish: Run on the side stream, and return an event.
        """
        check, _ = self._open("reduce_gradients")
        table = check.plan(plan, self._sizes).experts_to_copy
        gradients, slots = check.tensors("gradients", gradients), check.tensors("slots", slots)
        views = _paired(check, "gradients", gradients, slots)
        work = partial(self._core.reduce_gradients, table, *views)
        return self._streams.run(work, [table, *gradients, *slots], async_finish)

    @on_all_ranks
    def reduce_grad(
        self,
        plan: MoonEPCommPlan | None = None,
        async_finish: bool = False,
        full_gate_grad: Tensor | None = None,
        full_up_grad: Tensor | None = None,
        full_down_grad: Tensor | None = None,
        gate_reduce_buffer: Tensor | None = None,
        up_reduce_buffer: Tensor | None = None,
        down_reduce_buffer: Tensor | None = None,
    ) -> Event | None:
        """MoonEP's form of ``reduce_gradients``: three gradients, and their three slot tensors."""
        check, _ = self._open("reduce_grad")
        plan = check.plan(plan, self._sizes)
        tensors = check.together(
            full_gate_grad=full_gate_grad,
            full_up_grad=full_up_grad,
            full_down_grad=full_down_grad,
            gate_reduce_buffer=gate_reduce_buffer,
            up_reduce_buffer=up_reduce_buffer,
            down_reduce_buffer=down_reduce_buffer,
        )
        return self.reduce_gradients(plan, tensors[:3], tensors[3:], async_finish)

    @on_all_ranks
    def reserve(self, parameters: Iterable[Tensor], gradients: bool = False) -> None:
        """Sizes the slot pool, which all layers share, for replicas of ordinary parameters.

        Collective, unless the pool is large enough already. Reserve for the largest layer first: a
        pool that is outgrown stays allocated. The buffer needs ``B >= E / R``.

        Args:
            parameters: This rank's ``[E / R, ...]`` tensors of one layer, of any type.
            gradients: Add float32 slots for their gradients.
        """
        check, _ = self._open("reserve")
        views = [opaque(tensor) for tensor in check.tensors("parameters", parameters)]
        self._core.reserve(views, bool(gradients), self._streams.current())

    @on_all_ranks
    def push_replicas(self, plan: MoonEPCommPlan, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Owners write their experts into the pool's planned slots, on whichever rank.

        Args:
            plan: Says which expert each slot holds.
            parameters: This rank's ``[E / R, ...]`` tensors, for which the pool is reserved.

        Returns:
            This rank's ``[B, ...]`` slots for each parameter, valid until the next push.
        """
        check, _ = self._open("push_replicas")
        table = check.plan(plan, self._sizes).experts_to_copy
        parameters = check.tensors("parameters", parameters)
        views = [opaque(tensor) for tensor in parameters]
        self._core.push_replicas(table, views, self._streams.current())
        slots = zip(self._core.replicas(views), parameters, strict=True)
        return [_shaped_like(imported(memory), like).view(like.dtype) for memory, like in slots]

    def replica_gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """The pool's float32 ``[B, ...]`` gradient slots for each parameter. They start as 0."""
        check, _ = self._open("replica_gradients")
        parameters = check.tensors("parameters", parameters)
        memories = self._core.replica_gradients([opaque(tensor) for tensor in parameters])
        slots = zip(memories, parameters, strict=True)
        return [_shaped_like(imported(memory), like) for memory, like in slots]

    @on_all_ranks
    def reduce_replica_gradients(
        self, plan: MoonEPCommPlan, gradients: Iterable[Tensor], async_finish: bool = False
    ) -> Event | None:
        """Adds the pool's gradient slots into the owners' float32 ``[E / R, ...]`` gradients.

        The arguments are as for ``reduce_gradients``.
        """
        check, _ = self._open("reduce_replica_gradients")
        table = check.plan(plan, self._sizes).experts_to_copy
        gradients = check.tensors("gradients", gradients)
        work = partial(self._core.reduce_replica_gradients, table, [*map(flattened, gradients)])
        return self._streams.run(work, [table, *gradients], async_finish)


def _paired(
    check: Check, name: str, experts: list[Tensor], slots: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Tensors of experts, and all ranks' slots for each, with as few axes as the core takes."""
    if len(slots) != len(experts):
        raise check.error("slots", f"hold {len(experts)} tensors like {name}", len(slots))
    pairs = [flattened_pair(*pair) for pair in zip(experts, slots, strict=True)]
    for index, (own, pool) in enumerate(pairs):
        if pool.dtype != own.dtype:
            rule, got = f"be {type_name(own.dtype)} like {name}[{index}]", type_name(pool.dtype)
            raise TypeError(error_message(check.operation, f"slots[{index}]", rule, got))
    return [own for own, _ in pairs], [pool for _, pool in pairs]


def _shaped_like(slots: Tensor, parameter: Tensor) -> Tensor:
    """Undoes ``flattened``."""
    return slots if slots.dim() == parameter.dim() else slots.unflatten(1, parameter.shape[1:])
