"""The devices that both PyTorch and this build can use."""

from collections.abc import Sequence

import torch

from evenmoe import _core


def available() -> list[torch.device]:
    gpus = _core.cuda_device_count() if torch.cuda.is_available() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def best() -> torch.device:
    return available()[:2][-1]


def deal(devices: Sequence[torch.device], ranks: int) -> list[torch.device]:
    """A device for each rank, in turn."""
    return [devices[rank % len(devices)] for rank in range(ranks)]


def info(device: torch.device) -> _core.DeviceInfo:
    return _core.device_info(device.type, device.index or 0)


def experts_kernels(device: torch.device) -> list[str]:
    """The matmuls' kernels, and the one that runs only the forward pass of ``experts``."""
    kernels = info(device).kernels
    return [*kernels, *(["hopper_token"] if "hopper_narrow" in kernels else [])]
