"""What the tests of torchtitan and Megatron share: their ranks, and how runs are compared.

``Ranks(4).run(function, *args)`` calls a function of a module's top level on each rank, and returns
the results. The ranks have a GPU each if there are enough, and otherwise use the CPU and Gloo.
"""

import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed

STEPS = 20
_TIMEOUT = timedelta(seconds=120)  # For a peer.
_DEADLINE = 300  # Seconds, for the next rank's result.


class Ranks:
    """Processes in one default group. They start at the first job, and again after a failure."""

    def __init__(self, size):
        self.size, self._processes, self._pipes = size, [], []

    def run(self, function, *args, **kwargs):
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, args, kwargs)))
            return self._collect()
        except BaseException:
            self.close()  # The other ranks may be anywhere in a collective.
            raise

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        # A fork saves each rank the host's import, but cannot use CUDA.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
        self._folder = tempfile.TemporaryDirectory()
        store = str(Path(self._folder.name, "store"))
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.device_count() < self.size else {}
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, store))
            loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            with mock.patch.dict(os.environ, LOCAL_RANK=str(rank), **loopback, **hidden):
                process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self):
        results, waiting = {}, dict(zip(self._pipes, range(self.size), strict=True))
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _DEADLINE)
            assert ready, f"no answer from ranks {sorted(waiting.values())}"
            for pipe in ready:
                rank = waiting.pop(pipe)
                failure, results[rank] = pickle.loads(pipe.recv_bytes())
                if failure:
                    pytest.fail(f"rank {rank} failed:\n{failure}", pytrace=False)
        return [results[rank] for rank in range(self.size)]


def _serve(pipe, rank, size, store):
    torch.set_num_threads(1)
    gc.freeze()  # Both hosts collect garbage often.
    # Or else Gloo's threads interrupt the holder of a lock, and then spin until it runs again.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    files = distributed.FileStore(store, size)
    distributed.init_process_group(backend, None, _TIMEOUT, size, rank, files)
    while multiprocessing.parent_process().is_alive():
        if not pipe.poll(1):
            continue
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(pickle.dumps((None, function(*args, **kwargs))))
        except BaseException:  # pytest's failures are no Exceptions.
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))


def ranks_fixture(size):
    @pytest.fixture(scope="session")
    def fixture():
        ranks = Ranks(size)
        yield ranks
        ranks.close()

    return fixture


def assert_close(got, expected, tolerance):
    """Two dicts of tensors, each by its norm, so that small ones count too."""
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        error, norm = (got[name].double() - value.double()).norm(), value.double().norm()
        assert error <= tolerance * norm, f"{name} is off by {error:.3g} of {norm:.3g}"


def assert_follows(got, expected, tolerance):
    """Two series, at every step."""
    torch.testing.assert_close(torch.tensor(got), torch.tensor(expected), rtol=tolerance, atol=0)


def assert_same_gradients(got, expected, rounded):
    if rounded:  # Elsewhere in a model, some are sums that cancel, and so mostly rounding.
        got, expected = (
            {n: g for n, g in each.items() if "experts" in n} for each in (got, expected)
        )
    assert_close(got, expected, 3e-2 if rounded else 1e-5)


def with_and_without(new_trainer, steps):
    """Pairs, with evenmoe and without: the first gradients, and every step's loss and norm."""
    runs = []
    for swap in (True, False):
        trainer = new_trainer(swap)
        losses, norms = zip(*map(trainer.step, range(steps)), strict=True)
        runs.append((trainer.first_gradients, losses, norms))
    return zip(*runs, strict=True)


def assert_trains_in_fp8(new_trainer):
    """e4m3 errs by 2.7% in the rms, and two layers round 16 times, which makes 11%. That flips some
    picks of the second router too, so one rank's loss at one step is noisy."""
    (got, expected), losses, _ = with_and_without(new_trainer, STEPS)
    errors = [(got[n] - g).norm() / g.norm() for n, g in expected.items() if "experts" in n]
    assert 0.03 < min(errors) <= max(errors) < 0.2, errors
    assert_follows(*map(sum, losses), 1e-2)
    assert losses[0][-1] < 0.9 * losses[0][0]


def assert_trains_alike(new_trainer, rounded, steps=STEPS):
    gradients, losses, norms = with_and_without(new_trainer, steps)
    assert_same_gradients(*gradients, rounded)
    assert_follows(*losses, 1e-2 if rounded else 1e-5)
    assert_follows(*norms, 3e-2 if rounded else 1e-4)
    if steps == STEPS and losses[0][0] > 0:  # Only the last stage has a loss.
        assert losses[0][-1] < 0.9 * losses[0][0]


def each_job(jobs):
    return pytest.mark.parametrize("job", jobs.values(), ids=jobs)


def manual_blocks(page):
    """The code of a page that needs its host, which tests/python/test_docs.py cannot run."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return re.findall(r"^```py\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
