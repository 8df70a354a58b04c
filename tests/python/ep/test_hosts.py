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
def torchrun(host, index, folder):
    command = [
        *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes=2", "--nproc-per-node=1", f"--node-rank={index}"),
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
        launcher.terminate()  # It ends its worker too.
        launcher.wait(PATIENCE)


def test_two_cpu_hosts_train_like_one_device_until_one_is_killed(hosts, tmp_path):
    model, batches = Stack(), [torch.randn(20, 32), torch.randn(13, 32)]
    torch.save((model.state_dict(), batches), tmp_path / "inputs")
    with torchrun(hosts[0], 0, tmp_path) as first, torchrun(hosts[1], 1, tmp_path) as second:
        check_hosts(hosts, [first, second], model, batches, tmp_path)


def check_hosts(hosts, launchers, model, batches, tmp_path):
    def logs():
        return "".join((tmp_path / f"log-{index}").read_text() for index in range(2))

    paths, deadline = [tmp_path / f"results-{i}" for i in range(2)], time.monotonic() + PATIENCE
    while not all(path.exists() for path in paths):
        assert all(launcher.poll() is None for launcher in launchers), logs()
        assert time.monotonic() < deadline, logs()
        time.sleep(0.1)
    workers, transports, gradients = zip(*map(torch.load, paths), strict=True)
    assert transports == ("collective", "collective")
    model(torch.cat(batches)).square().sum().backward()
    assert_gradients_close(merged(gradients), gradients_of(model), torch.float32)

    # A host that dies says no goodbye, so its address goes first.
    assert launchers[0].poll() is None, logs()
    ip("-n", hosts[1], "address", "delete", f"{ADDRESSES[1]}/24", "dev", WIRE)
    os.kill(workers[1], signal.SIGKILL)
    launchers[1].kill()
    killed = time.monotonic()
    assert launchers[0].wait(PATIENCE) != 0
    assert "PeerTimeoutError: experts" in logs()
    assert "on rank 0: rank 1 " in logs()
    assert float((tmp_path / "failed-0").read_text()) - killed < 2 * TIMEOUT
