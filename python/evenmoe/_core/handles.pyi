from typing import Any, TypeAlias

Capsule: TypeAlias = Any  # A DLPack capsule, whose tensor the caller keeps alive.
Workspace: TypeAlias = tuple[int, int]  # Address and bytes.
Stream: TypeAlias = tuple[int, int]  # CUDA handle and CPU threads.
