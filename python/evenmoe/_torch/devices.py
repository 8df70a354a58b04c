"""The devices that both PyTorch and this build can use."""

import ctypes
from collections.abc import Sequence

import torch

from evenmoe import _core

_NO_GPU = (34, 100)  # What cuInit returns from the toolkit's stub, and where it sees no device.


def build() -> str:
    """What this build can run on, in words."""
    return f"built with CUDA {_core.cuda_version}" if _core.cuda_version else "CPU-only build"


def available() -> list[torch.device]:
    gpus = _core.cuda_device_count() if torch.cuda.is_available() else 0
    return [torch.device("cpu"), *(torch.device("cuda", index) for index in range(gpus))]


def best() -> torch.device:
    """Raises rather than take the CPU beside a GPU that cannot be used."""
    if reason := why_no_gpu():
        raise RuntimeError(f"{reason}. To run on the CPU, pass --device cpu")
    return available()[:2][-1]


def why_no_gpu() -> str | None:
    """Why this machine's GPU is not available; None if it is, or if there is none."""
    if len(available()) > 1:
        return None
    version, status = _driver()
    if status in _NO_GPU and not (torch.cuda.is_available() or _core.cuda_device_count()):
        return None
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    for user, needed in (
        ("this build of evenmoe", _core.cuda_version),
        ("PyTorch", torch.version.cuda),
    ):
        if needed and 0 < version // 1000 < int(needed.partition(".")[0]):
            return (
                f"the GPU's driver is for {driver}, and {user} needs one for CUDA {needed}: "
                "update the driver"
            )
    if status not in (0, *_NO_GPU):
        return f"the GPU's driver does not start (cuInit returns {status}): see nvidia-smi"
    if not _core.cuda_version:
        return (
            "there is a GPU, but evenmoe was built without CUDA: "
            "install it again with nvcc 12.8 or later on PATH"
        )
    if not torch.cuda.is_available():
        return (
            f"there is a GPU, but PyTorch {torch.__version__} cannot use it: "
            f"install its build for {driver} or earlier"
        )
    return f"evenmoe's CUDA {_core.cuda_version} cannot use the GPU: update its driver"


def _driver() -> tuple[int, int]:
    """Its CUDA version and cuInit's status. A runtime newer than the driver counts no GPUs."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, _NO_GPU[-1]
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value, driver.cuInit(0)


def deal(devices: Sequence[torch.device], ranks: int) -> list[torch.device]:
    """A device for each rank, in turn."""
    return [devices[rank % len(devices)] for rank in range(ranks)]


def info(device: torch.device) -> _core.DeviceInfo:
    return _core.device_info(device)


def experts_kernels(device: torch.device) -> list[str]:
    """The matmuls' kernels, and those that run only the forward pass of ``experts``."""
    return info(device).kernels + info(device).layer_kernels
