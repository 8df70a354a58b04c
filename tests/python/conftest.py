"""One suite for every device and kernel that is present. Select with -k cpu or -k cuda."""

import gc
import os
import re
from functools import partial
from types import SimpleNamespace

# Read when torch loads. Idle threads that spin would starve the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Read when CUDA starts. Ranks that are threads must not share a hardware queue.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import hypothesis
import pytest
import torch

from evenmoe._torch import devices
from support import Target
from support.ranks import new_pool, uses_pool

DEVICES = devices.available()[:2]
TARGETS = [
    Target(device, kernel)
    for device in DEVICES
    for kernel in ("auto", *devices.info(device).kernels)
]
# CUDA has started. A GPU has only so many queues, and a child that is one rank needs the usual 8.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")

# Workers share the cores, but two threads at least keep the threaded paths tested.
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
torch.set_num_threads(max(2, torch.get_num_threads() // WORKERS))


def pytest_report_header():
    return "evenmoe: " + ", ".join(map(str, TARGETS))


@pytest.fixture(params=DEVICES, ids=lambda device: device.type)
def device(request):
    return request.param


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def pools_of_four():
    """Each starts at its first job."""
    with new_pool(4, "processes") as on_cpu, new_pool(4, "nccl") as on_gpus:
        yield {"cpu": on_cpu, "cuda": on_gpus}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(DEVICES[0], id="cpu", marks=pytest.mark.xdist_group("four")),
        *(pytest.param(gpu, id="cuda-nccl") for gpu in DEVICES[1:]),
    ],
)
def four(request, pools_of_four):
    """Four processes that are a default group of their own, which meshes and Trainer need."""
    device = request.param
    pool = pools_of_four[device.type]
    return SimpleNamespace(device=device, run=partial(pool.run, range(4), device), close=pool.close)


def pytest_generate_tests(metafunc):
    """The arguments gpu and gpu_target are device and target without the CPU."""
    skipped = [pytest.param(None, id="no-gpu", marks=pytest.mark.skip(reason="needs a GPU"))]
    if "gpu" in metafunc.fixturenames:
        gpus = [pytest.param(device, id=device.type) for device in DEVICES[1:]]
        metafunc.parametrize("gpu", gpus or skipped)
    if "gpu_target" in metafunc.fixturenames:
        targets = [pytest.param(t, id=str(t)) for t in TARGETS if t.device.type == "cuda"]
        metafunc.parametrize("gpu_target", targets or skipped)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests of a GPU, and puts those that start processes there into a few groups.

    A group runs on one worker, which bounds the CUDA contexts that exist at once.
    """
    for item in items:
        spec = getattr(item, "callspec", None)
        if not (spec and re.search("cuda|no-gpu", f"{spec.id} {spec.params}")):
            continue
        item.add_marker(pytest.mark.gpu)
        if "four" in spec.params:
            group = "four"
        elif item.get_closest_marker("xdist_group") == uses_pool.mark:
            group = "nccl" if "nccl" in spec.id else "gloo"
        elif item.get_closest_marker("own_processes"):
            group = "launched"
        elif re.search("processes|nccl", item.name):
            group = "own"
        else:
            continue
        item.add_marker(pytest.mark.xdist_group(f"gpu-{group}"), append=False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _return_memory():
    """Workers share the GPU, so none may keep a large test's memory in its cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def _no_collection():
    """Freeing an old test's shared memory waits for the GPU, which would break a capture."""
    gc.disable()
    yield
    gc.enable()
