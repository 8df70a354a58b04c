"""Draws sizes, ids and places in memory, and watches what the operations write.

EVENMOE_EXAMPLES sets how many problems each test draws.
"""

import os
from contextlib import contextmanager

import hypothesis
import torch
import torch._dynamo  # A mode's first op imports it, and it must not keep a patched allocator.
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import evenmoe
from evenmoe import Activation, QuantizedTensor
from evenmoe._torch import devices
from support import GATES, GUARD_BYTES, KINDS, memory_of
from support.backward import guarded_allocations

INTEGERS = [torch.int32, torch.int64]
EDGES = [edge + step for edge in (8, 16, 32, 48, 64, 128, 160, 256, 320) for step in (-1, 0, 1)]
EXAMPLES = int(os.environ.get("EVENMOE_EXAMPLES", 30 if devices.available()[1:] else 8))


def drawn(test):
    """Repeats a test, whose `data` is for a Draws."""
    return hypothesis.settings(max_examples=EXAMPLES)(hypothesis.given(data=st.data())(test))


class Draws:
    """One example's choices. A failure prints them, with their names."""

    def __init__(self, data):
        self._data = data
        torch.manual_seed(self.number("seed", 0, 2**16))

    def choice(self, name, *options):
        return self._data.draw(st.sampled_from(options), label=name)

    def flag(self, name):
        return self.choice(name, False, True)

    def number(self, name, least, most, multiple=1):
        return self.choice(name, *range(least + -least % multiple, most + 1, multiple))

    def size(self, name, least, most):
        """Small, at the edge of a tile, or anything."""
        sizes = range(least, most + 1)
        kinds = [kind for kind in (sizes, sizes[:8], [n for n in EDGES if n in sizes]) if kind]
        return self._data.draw(st.one_of(map(st.sampled_from, kinds)), label=name)

    def activation(self, clamps=True):
        kind, gate = self.choice("kind", *KINDS), self.choice("gate", *GATES)
        return Activation(
            kind,
            **GATES[gate],
            alpha=self.choice("alpha", 1.0, 1.702) if kind == "silu" else 1.0,
            limit=self.choice("limit", None, 1.5) if clamps else None,
            up_offset=0.0 if gate == "ungated" else self.choice("up_offset", 0.0, 1.0),
            gate_cap=self.choice("gate_cap", 1.0, 4.0) if kind == "situ" else 1.0,
            up_cap=self.choice("up_cap", None, 2.0)
            if kind == "situ" and gate != "ungated"
            else None,
        )

    def ids(self, shape, experts):
        """With repeats in a row, idle experts, and perhaps some that name no expert."""
        skew = self.choice("skew", 1, 4)
        ids = torch.randperm(experts)[(torch.rand(shape).double() ** skew * experts).long()]
        return self.spoiled(ids, experts)

    def spoiled(self, ids, experts):
        dtype = self.choice("id type", *INTEGERS)
        limits = torch.iinfo(dtype)
        invalid = [-1, experts, 2**30, limits.min, limits.max] + [2**32] * (dtype == torch.int64)
        invalid = torch.tensor(invalid)[torch.randint(len(invalid), ids.shape)]
        share = self.choice("invalid ids", 0.1, 0.0, 0.5)
        return torch.where(torch.rand(ids.shape) < share, invalid, ids).to(dtype)

    def view(self, name, tensor, aligned=False, transposes=True):
        """The same values somewhere else, amid poison. Aligned, TMA can read them."""
        if tensor is None:
            return None
        if isinstance(tensor, QuantizedTensor):
            data, scales, extra, inputs = tensor._stored
            if tensor.layout == "fast":
                data = amid_poison(data)
            else:
                data = self.view(name, data, aligned, transposes=False)
                scales = self.view(f"{name} scales", scales)
                extra = self.view(f"{name} extra", extra)
            return QuantizedTensor._from_stored((data, scales, extra, inputs), tensor._spec)
        unit = max(16 // tensor.itemsize, 1)
        units = [0, unit, 3 * unit] + [1, max(unit // 2, 1)] * (not aligned)
        offset = self.choice(f"{name} offset", *units)
        if self.flag(f"{name} dense"):
            return amid_poison(tensor, offset)
        paddings = [self.choice(f"{name} padding", *units) for _ in tensor.shape[1:]]
        step = 1 if aligned or not transposes else self.choice(f"{name} step", 1, 1, 2)
        if transposes and tensor.dim() > 1 and self.flag(f"{name} transposed"):
            return amid_poison(tensor.mT, offset, paddings, step).mT
        return amid_poison(tensor, offset, paddings, step)


def amid_poison(tensor, offset=0, paddings=None, step=1):
    """A copy with guard bands and gaps, in elements. Their bits are a NaN, or an index of -1."""
    strides = [step]
    for size, padding in zip(tensor.shape[:0:-1], paddings or [0] * tensor.dim(), strict=False):
        strides.insert(0, max(size, 1) * strides[0] + padding)
    size = (offset + len(tensor) * strides[0]) * tensor.itemsize + 2 * GUARD_BYTES
    memory = torch.full([size], 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    view = memory.as_strided(tensor.shape, strides, GUARD_BYTES // tensor.itemsize + offset)
    _bytes_of(view).copy_(_bytes_of(tensor))
    return view


def _bytes_of(tensor, memory=None):
    """Its elements' bytes, in its own allocation or in a copy of that."""
    memory, size = memory_of(tensor) if memory is None else memory, tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return memory.as_strided([*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size)


class _Watch(TorchDispatchMode):
    """In its arguments' allocations, an op may change only the elements of its outputs."""

    calls = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.namespace != "evenmoe":
            return op(*args, **kwargs or {})
        self.calls += 1
        named = zip(op._schema.arguments, args, strict=True)
        tensors = [(entry, value) for entry, value in named if isinstance(value, torch.Tensor)]
        copies = {t.untyped_storage().data_ptr(): memory_of(t).clone() for _, t in tensors}
        result = op(*args)
        for entry, tensor in tensors:
            if entry.is_write and tensor.numel():
                copy = copies[tensor.untyped_storage().data_ptr()]
                _bytes_of(tensor, copy).copy_(_bytes_of(tensor))
        for entry, tensor in tensors:
            copy = copies[tensor.untyped_storage().data_ptr()]
            assert torch.equal(memory_of(tensor), copy), f"{op} wrote in or around {entry.name}"
        return result


@contextmanager
def watched():
    """Guards the ops' arguments, and poisons and guards whatever they allocate."""
    with guarded_allocations(), _Watch() as watch:
        yield
    assert watch.calls


@contextmanager
def unless_refused(target):
    """Draws another example if a Hopper kernel, or a GPU's shared memory, cannot take this one."""
    try:
        yield
    except evenmoe.InapplicableError as error:
        forced = is_hopper(target) and f"got {target.kernel}, which needs" in str(error)
        hypothesis.assume(not (forced or "bytes of shared memory" in str(error)))
        raise


def is_hopper(target):
    return target.kernel.startswith("hopper")
