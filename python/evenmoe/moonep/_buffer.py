"""MoonEP's names for a buffer with local groups, and for the calls on its pools."""

from typing import Any

from torch import Tensor

from evenmoe import ep
from evenmoe.ep._endpoint import on_all_ranks
from evenmoe.ep._streams import Event


class Buffer(ep.Buffer):
    """An ``ep.Buffer`` with ``local_groups``, and as many slots as a rank has experts.

    With m = E / R, ``cu_seqlens`` has 2m entries: this rank's experts, and then its slots.
    ``dispatch``, ``combine``, ``destroy`` and the arguments are those of ``ep.Buffer``, whose
    further keywords, such as ``device`` and ``timeout``, go in ``options``.
    """

    def __init__(
        self,
        S: int,  # noqa: N803
        H: int,  # noqa: N803
        K: int,  # noqa: N803
        E: int,  # noqa: N803
        num_ep_ranks: int,
        num_sms: int | None = None,
        token_padding: int = 128,
        group: Any = None,
        comm_stream_priority: int = -1,
        enable_pdl: bool = True,
        explicitly_destroy: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            *(S, H, K, E, num_ep_ranks, num_sms, token_padding, None, group),
            *(comm_stream_priority, enable_pdl, explicitly_destroy),
            local_groups=True,
            **options,
        )

    @on_all_ranks
    def prefetch_weight(  # type: ignore[override]
        self,
        plan: ep.MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        local_gate_weight: Tensor | None = None,
        local_up_weight: Tensor | None = None,
        local_down_weight: Tensor | None = None,
        gate_prefetch_buffer: Tensor | None = None,
        up_prefetch_buffer: Tensor | None = None,
        down_prefetch_buffer: Tensor | None = None,
        local_gate_scale: Tensor | None = None,
        local_up_scale: Tensor | None = None,
        local_down_scale: Tensor | None = None,
        gate_scale_prefetch_buffer: Tensor | None = None,
        up_scale_prefetch_buffer: Tensor | None = None,
        down_scale_prefetch_buffer: Tensor | None = None,
    ) -> Event | None:
        """``push_experts`` of three weights, and either three scales or none.

        Each local tensor is ``[m, ...]``, and its prefetch buffer is ``[R, m, ...]`` in shared
        memory, with any gap between ranks.
        """
        check, _ = self._open("prefetch_weight")
        plan = check.plan(plan, self._sizes)
        tensors = check.together(
            local_gate_weight=local_gate_weight,
            gate_prefetch_buffer=gate_prefetch_buffer,
            local_up_weight=local_up_weight,
            up_prefetch_buffer=up_prefetch_buffer,
            local_down_weight=local_down_weight,
            down_prefetch_buffer=down_prefetch_buffer,
        )
        scales = {
            "local_gate_scale": local_gate_scale,
            "gate_scale_prefetch_buffer": gate_scale_prefetch_buffer,
            "local_up_scale": local_up_scale,
            "up_scale_prefetch_buffer": up_scale_prefetch_buffer,
            "local_down_scale": local_down_scale,
            "down_scale_prefetch_buffer": down_scale_prefetch_buffer,
        }
        if any(scale is not None for scale in scales.values()):
            tensors += check.together(**scales)
        return self.push_experts(plan, tensors[::2], tensors[1::2], async_finish)

    @on_all_ranks
    def reduce_grad(  # type: ignore[override]
        self,
        plan: ep.MoonEPCommPlan | None = None,
        async_finish: bool = False,
        *,
        local_gate_grad: Tensor | None = None,
        local_up_grad: Tensor | None = None,
        local_down_grad: Tensor | None = None,
        gate_reduce_buffer: Tensor | None = None,
        up_reduce_buffer: Tensor | None = None,
        down_reduce_buffer: Tensor | None = None,
    ) -> Event | None:
        """``reduce_gradients`` of three float32 gradients.

        Each local gradient is ``[m, ...]``, and its reduce buffer is ``[R, m, ...]`` in shared
        memory, with any gap between ranks.
        """
        check, _ = self._open("reduce_grad")
        plan = check.plan(plan, self._sizes)
        tensors = check.together(
            local_gate_grad=local_gate_grad,
            gate_reduce_buffer=gate_reduce_buffer,
            local_up_grad=local_up_grad,
            up_reduce_buffer=up_reduce_buffer,
            local_down_grad=local_down_grad,
            down_reduce_buffer=down_reduce_buffer,
        )
        return self.reduce_gradients(plan, tensors[::2], tensors[1::2], async_finish)
