"""The link over Gloo, where its threads hand work to each other."""

import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
import torch

from evenmoe.comm._host_link import HostLink


def link_over(group):
    group.rank.return_value, group.size.return_value = 0, 2
    return HostLink(group, "gloo", 0, Mock(prefix="test", links=[]))


def test_an_interrupted_post_outlasts_its_writer(monkeypatch):
    interrupted, returned, outlived = threading.Event(), threading.Event(), []

    def send(*_):
        interrupted.wait()
        outlived.append(returned.wait(0.2))

    def interrupt(_):
        interrupted.set()
        raise KeyboardInterrupt

    link = link_over(Mock(send=send))
    monkeypatch.setattr(Future, "result", interrupt)
    with pytest.raises(KeyboardInterrupt):
        link.post([(True, 1, 1, torch.to_dlpack(torch.ones(4)))], 0)
    returned.set()
    link._writer.shutdown()
    assert outlived == [False]


def test_it_disconnects_under_any_default_device():
    group = Mock()
    with torch.device("meta"):
        link_over(group)._disconnect()
    assert group.recv.call_args.args[0][0].is_cpu
