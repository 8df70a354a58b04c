"""What torchrun starts on each host of test_hosts.py: training steps, until one fails."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed

import evenmoe
from support.ep_backward import gradients_of, split_stack
from support.ranks import Rank


def main(folder, timeout):
    distributed.init_process_group("gloo")
    size = distributed.get_world_size()
    rank = Rank(distributed.get_rank(), size, distributed.group.WORLD, torch.device("cpu"))
    state, batches = torch.load(folder / "inputs")
    model = split_stack(rank, state, experts=8, timeout=timeout)
    transport = evenmoe.ep.Buffer(1, 8, 1, size, size, device="cpu").transport

    def step():
        model.zero_grad()
        model(batches[rank.index]).square().sum().backward()

    step()
    decoder = split_stack(rank, state, experts=8, balance="auto", transport="fixed")
    with torch.no_grad():
        decoded = decoder(batches[rank.index])
    torch.save(
        (os.getpid(), transport, gradients_of(model), decoded), folder / f"partial-{rank.index}"
    )
    (folder / f"partial-{rank.index}").rename(folder / f"results-{rank.index}")
    try:
        while True:
            step()
            time.sleep(0.01)
    except evenmoe.PeerTimeoutError:
        (folder / f"failed-{rank.index}").write_text(str(time.monotonic()))
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
