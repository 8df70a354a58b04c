"""Training under torchrun on two hosts: network namespaces that the test makes, and joins."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support import assert_close
from support.backward import assert_gradients_close
from support.ep_backward import Stack, gradients_of, merged

TIMEOUT = 5.0
PATIENCE = 150.0  # For processes to start or end.
ADDRESSES = "10.0.0.1", "10.0.0.2"
WIRE = "wire"


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """Their one wire leads to each other."""
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    first, second = names = [f"evenmoe-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", first, "link", "add", WIRE, "type", "veth", "peer", WIRE, "netns", second)
            for name, address in zip(names, ADDRESSES, strict=True):
                ip("-n", name, "address", "add", f"{address}/24", "dev", WIRE)
                ip("-n", name, "link", "set", WIRE, "up")
                ip("-n", name, "link", "set", "lo", "up")
        except subprocess.CalledProcessError as error:
            if not re.search(
                "not permitted|denied|not supported|Unknown device type", error.stderr
            ):
                raise
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        yield names


@contextlib.contextmanager
def torchrun(host, index, ranks, folder):
    command = [
        *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes=2", f"--nproc-per-node={ranks}", f"--node-rank={index}"),
        *(f"--master-addr={ADDRESSES[0]}", f"--local-addr={ADDRESSES[index]}"),
        *(Path(__file__).with_name("two_hosts_job.py"), folder, str(TIMEOUT)),
    ]
    settings = {"GLOO_SOCKET_IFNAME": WIRE, "CUDA_VISIBLE_DEVICES": ""}
    settings["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with (folder / f"log-{index}").open("w") as log:
        launcher = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
    try:
        yield launcher
    finally:
        launcher.terminate()  # It ends its workers too.
        launcher.wait(PATIENCE)


@pytest.mark.parametrize(("ranks", "transport"), [(1, "collective"), (2, "hierarchical")])
def test_two_cpu_hosts_train_like_one_device_until_one_is_killed(hosts, ranks, transport, tmp_path):
    model, batches = Stack(experts=8), [torch.randn(t, 32) for t in (20, 13, 0, 17)[: 2 * ranks]]
    torch.save((model.state_dict(), batches), tmp_path / "inputs")
    with (
        torchrun(hosts[0], 0, ranks, tmp_path) as first,
        torchrun(hosts[1], 1, ranks, tmp_path) as second,
    ):
        check_hosts(hosts, [first, second], model, batches, transport, tmp_path)


def check_hosts(hosts, launchers, model, batches, transport, tmp_path):
    def logs():
        return "".join((tmp_path / f"log-{index}").read_text() for index in range(2))

    paths = [tmp_path / f"results-{rank}" for rank in range(len(batches))]
    deadline, per_host = time.monotonic() + PATIENCE, len(batches) // 2
    while not all(path.exists() for path in paths):
        assert all(launcher.poll() is None for launcher in launchers), logs()
        assert time.monotonic() < deadline, logs()
        time.sleep(0.1)
    workers, transports, gradients, decoded = zip(*map(torch.load, paths), strict=True)
    assert set(transports) == {transport}
    y = model(torch.cat(batches))
    assert_close(torch.cat(decoded), y.detach())
    y.square().sum().backward()
    assert_gradients_close(merged(gradients), gradients_of(model), torch.float32)

    # A host that dies says no goodbye, so its address goes first.
    assert launchers[0].poll() is None, logs()
    ip("-n", hosts[1], "address", "delete", f"{ADDRESSES[1]}/24", "dev", WIRE)
    for worker in workers[per_host:]:
        os.kill(worker, signal.SIGKILL)
    launchers[1].kill()
    killed = time.monotonic()
    assert launchers[0].wait(PATIENCE) != 0
    assert "PeerTimeoutError: experts" in logs()
    # The launcher ends a host's other ranks once one has failed.
    assert re.search(rf"on rank [0-{per_host - 1}]: ranks? [{per_host}-9]", logs()), logs()
    failures = [float(path.read_text() or "inf") for path in tmp_path.glob("failed-*")]
    assert min(failures) - killed < 2 * TIMEOUT
