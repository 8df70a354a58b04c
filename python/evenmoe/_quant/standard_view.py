"""Elements and scales that lie in the fast layout, as tensors in the standard one.

A view has no memory of its own. An operation on it unpacks the matrices that it touches, and one
that writes repacks them where they were, which is where a captured graph reads them.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from evenmoe._quant import formats
from evenmoe._torch.library import error_message, mark_written

# A write repacks its neighbours too, and loaders fill a state dict from several threads.
_repacking = threading.Lock()


class _Part:
    """The elements (0), scales (1) or extra (2) of a stack [E, N, K] in the fast layout."""

    def __init__(
        self, fast: Tensor, format: str, contents: formats.Fast, index: int, size: int
    ) -> None:
        self.fast, self.format, self.contents, self.index = fast, format, contents, index
        self.size = size  # Bytes a matrix, in the standard layout.
        self.snapshot: Tensor | None = None

    def unpack(self, experts: slice) -> list[Tensor]:
        fast = self.fast[experts]
        parts: list[Tensor] = formats.from_fast_op(fast, [len(fast)], self.format, self.contents)
        return parts

    def __reduce__(self) -> tuple[Any, ...]:
        """Checkpoint staging copies a tensor's attributes, and this layout must not be stored."""
        return tuple, ()


class StandardView(Tensor):
    """Reads and writes through to the fast layout. Its copies and pickles are plain tensors."""

    _part: _Part
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def _of(part: _Part, like: Tensor) -> "StandardView":
        view: StandardView = Tensor._make_wrapper_subclass(
            StandardView,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=part.fast.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(view)
        view._part = part
        return view

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode passes on ops like reshape, which may or may not give a view.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            rule = "keep its shape and memory, since it is a view of packed weights"
            raise NotImplementedError(error_message(func.__name__, "a tensor", rule, "this call"))
        if func.is_view:
            view = args[0]
            result = func(view._within(view._whole("meta"), 0), *args[1:], **kwargs)
            with torch.inference_mode(view.is_inference()):
                return tree_map_only(Tensor, lambda like: cls._of(view._part, like), result)
        if func is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0]._write(*tree_map_only(cls, cls._read, args[1:]), **kwargs)
            return args[0]
        if func is torch.ops.aten.new_empty.default:
            return args[0]._new_empty(*args[1:], **kwargs)
        return _run_on_copies(func, args, kwargs)

    def _experts(self) -> slice:
        """Those that it touches."""
        if self.numel() == 0:
            return slice(0, 0)
        first, size = int(self.storage_offset()), self._part.size
        last = first + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)
        )
        start = first * self.itemsize // size
        if start * size % self.itemsize:  # A wider type must stay aligned.
            start = 0
        return slice(start, ((last + 1) * self.itemsize - 1) // size + 1)

    def _whole(self, device: torch.device | str) -> Tensor:
        size = len(self._part.fast) * self._part.size
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _within(self, memory: Tensor, first_expert: int) -> Tensor:
        """The same view of real bytes, which start at that expert."""
        skipped = first_expert * self._part.size // self.itemsize
        offset = self.storage_offset() - skipped if self.numel() else 0
        memory = memory.view(-1).view(torch.uint8)
        flat = memory[: memory.numel() // self.itemsize * self.itemsize].view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + offset)

    def _read(self) -> Tensor:
        experts = self._experts()
        return self._within(self._part.unpack(experts)[self._part.index], experts.start)

    def _write(self, values: Tensor, non_blocking: bool = False) -> None:
        part, experts = self._part, self._experts()
        with _repacking, torch.inference_mode(part.fast.is_inference()), torch.no_grad():
            parts = part.unpack(experts)
            self._within(parts[part.index], experts.start).copy_(values, non_blocking)
            part.fast[experts] = formats.to_fast_op(*[*parts, None][:3], part.format)
        mark_written(part.fast)

    def _new_empty(self, shape: Sequence[int], **options: Any) -> Tensor:
        """``async_save`` stages a tensor without memory by this call alone, so it gets values."""
        options.setdefault("dtype", self.dtype)
        new = self._part.fast.new_empty(shape, **options)
        return new.copy_(self._read()) if new.shape == self.shape else new

    def _snapshot(self) -> Tensor:
        """A copy for callers that want an address, as safetensors does. It lives with the views."""
        part, experts = self._part, self._experts()
        with torch.inference_mode(False):
            if part.snapshot is None:
                part.snapshot = self._whole(self.device)
            unpacked = part.unpack(experts)[part.index].flatten(1).view(torch.uint8)
            part.snapshot.view(-1, part.size)[experts] = unpacked
        return self._within(part.snapshot, 0)

    def data_ptr(self) -> int:
        return self._snapshot().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._snapshot().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._read().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False  # A write would be lost.
        return array

    def tolist(self) -> Any:
        return self._read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._read()


# A queue shares tensors of the plain type only, and cannot pickle a GPU's memory.
ForkingPickler.register(
    StandardView, lambda view: torch.multiprocessing.reductions.reduce_tensor(view._read())
)


def _run_on_copies(func: Any, args: Any, kwargs: Any) -> Any:
    views = {id(view): view for view in _views_in((args, kwargs))}
    copies = {key: view._read() for key, view in views.items()}
    written = list(_views_in(written_arguments(func, args, kwargs)))
    collective = func.namespace == "c10d" and written
    if collective and torch.distributed.distributed_c10d._world.pg_coalesce_state:
        rule = (
            "be a plain one in a batch, which lands too late to be repacked (copy_ it afterwards)"
        )
        raise NotImplementedError(error_message(func.__name__, "a tensor", rule, "packed weights"))
    args, kwargs = tree_map_only(StandardView, lambda view: copies[id(view)], (args, kwargs))
    result = func(*args, **kwargs)
    if collective:
        work = torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        if work is not None:  # NCCL has none for what it runs on the current stream.
            work.wait()
    for view in written:
        view._write(copies[id(view)])
    originals = {id(copies[id(view)]): view for view in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _views_in(arguments: Any) -> Iterator[StandardView]:
    return (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, StandardView))


def written_arguments(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an op writes to."""
    if func.namespace == "c10d":  # Their schemas do not say.
        return [args[0]] if func._opname.endswith("_") else []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def standard_views(
    fast: Tensor, stack: Sequence[int], format: str, contents: formats.Fast
) -> list[Tensor]:
    """The elements, the scales and any extra of a matrix, or of a stack of this many."""
    likes = formats.new_standard(torch.empty(0, device="meta"), stack, format, contents)
    sizes = [math.prod(like.shape[-2:]) * like.itemsize for like in likes]
    return [
        StandardView._of(_Part(fast, format, contents, index, sizes[index]), like)
        for index, like in enumerate(likes)
    ]


def fast_behind(parts: Sequence[Tensor], format: str, contents: formats.Fast) -> Tensor | None:
    """The matrices in the fast layout of which these are all the parts, whole, if any."""
    found = []
    for index, view in enumerate(parts):
        if not (isinstance(view, StandardView) and view._part.index == index and view.numel()):
            return None
        part, fast = view._part, view._part.fast[view._experts()]
        whole = view.dim() in (2, 3) and view.nbytes == len(fast) * part.size
        if not (
            whole and view.is_contiguous() and (part.format, part.contents) == (format, contents)
        ):
            return None
        if math.prod(view.shape[-2:]) * view.itemsize != part.size:
            return None
        found.append(fast)
    return found[0] if all(found[0].is_set_to(fast) for fast in found) else None


def plain(tensor: Tensor) -> Tensor:
    """A copy of a view, and any other tensor as it is."""
    return tensor._read() if isinstance(tensor, StandardView) else tensor
