"""The host's time in one eager call of the experts block, without a CUDA graph."""

from collections.abc import Sequence

from torch import Tensor

from evenmoe._tools.bench import timing
from evenmoe._tools.bench.layer_suite import LayerSuite
from evenmoe._tools.bench.results import Result, setting
from evenmoe._tools.bench.workload import Row


class HostSuite(LayerSuite):
    def prepare(self) -> dict[str, object]:
        return setting("host", self.device, self.dtype)

    def _time(self, calls: Sequence[timing.Call], tokens: int) -> tuple[float, list[Tensor]]:
        return timing.host(calls, self.device, self._budget(1))

    def _floor_us(self, row: Row, tokens: int, touched_bytes: float) -> None:
        return None

    def _recorded(self, row: Row, tokens: int) -> dict[str, Result]:
        return {}
