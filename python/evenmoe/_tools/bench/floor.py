"""What the device can do at best, measured with PyTorch's dense kernels."""

from functools import partial
from typing import NamedTuple

import torch

from evenmoe._tools.bench import timing

_GPU_SIZE = 8192  # Of the square matrices that are multiplied.


class Rates(NamedTuple):
    flops: float
    bytes: float

    def floor(self, flops: float, touched_bytes: float) -> float:
        """The seconds that the arithmetic or the reading takes, whichever is longer."""
        return max(flops / self.flops, touched_bytes / self.bytes)


def measure(
    device: torch.device, dtype: torch.dtype, matmul: timing.Budget, read: timing.Budget
) -> Rates:
    gpu = device.type == "cuda"
    size = _GPU_SIZE if gpu else 1024
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    matmul_seconds, _ = timing.measure([lambda: a @ b.T], device, matmul)

    # Far larger than any cache. Which reduction reads fastest depends on the device.
    data = torch.ones(2, 1 << (28 if gpu else 26), device=device)
    readers: list[timing.Call] = [data.sum, lambda: data[0].dot(data[1])]
    read_seconds = min(timing.measure([reader], device, read)[0] for reader in readers)
    return Rates(2 * size**3 / matmul_seconds, data.nbytes / read_seconds)


def with_fp8(rates: Rates, device: torch.device, matmul: timing.Budget) -> Rates:
    """With the rate of fp8 products, if the device has them."""
    if device.type == "cpu" or torch.cuda.get_device_capability(device) < (8, 9):
        return rates
    a, b = torch.randn(2, _GPU_SIZE, _GPU_SIZE, device=device).to(torch.float8_e4m3fn)
    one = torch.ones((), device=device)
    product = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    seconds, _ = timing.measure([product], device, matmul)
    return rates._replace(flops=2 * _GPU_SIZE**3 / seconds)
