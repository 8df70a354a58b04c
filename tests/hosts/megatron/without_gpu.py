"""Lets Megatron, which names CUDA throughout, run on the CPU. No arithmetic is replaced."""

import contextlib
import functools
import logging

import torch


class _InOrder:
    """A stream or an event. The CPU has done its work when a call returns."""

    def __init__(self, *args, **kwargs):
        pass

    wait = record = synchronize = wait_event = wait_stream = __init__

    def record_event(self):
        return self


def _on_cpu(function):
    def moved(value):
        named = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return "cpu" if named else value

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*map(moved, args), **{name: moved(v) for name, v in kwargs.items()})

    return wrapper


def _type_name(tensor, *args, real=torch.Tensor.type):
    """The optimizers take only types with these names."""
    return real(tensor, *args) if args else real(tensor).replace("torch.", "torch.cuda.")


def _all_to_all(*args, real=torch.distributed.all_to_all_single, **kwargs):
    """Megatron turns its sizes into numbers only as it fetches them from a GPU."""
    listed = {name: v.tolist() for name, v in kwargs.items() if isinstance(v, torch.Tensor)}
    return real(*args, **kwargs | listed)


def install():
    cuda = torch.cuda
    torch.distributed.all_to_all_single = _all_to_all
    for name in ("empty", "zeros", "ones", "full", "tensor", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Tensor.type = _type_name
    cuda.Stream = cuda.Event = cuda.current_stream = _InOrder
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.current_device = lambda: "cpu"
    cuda.synchronize = lambda device=None: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()

    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda state, **kwargs: torch.set_rng_state(state)
    # It would warn, at each draw, that the CPU's generator has moved.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
