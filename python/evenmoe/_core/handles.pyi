from typing import Any, TypeAlias

Capsule: TypeAlias = Any  # A DLPack capsule, whose tensor the caller keeps alive.
Workspace: TypeAlias = tuple[int, int]  # Address and bytes.
Stream: TypeAlias = tuple[int, int]  # CUDA handle and CPU threads.
# Elements, the format or "none", scales, and the rows and columns if in the fast layout.
Operand: TypeAlias = tuple[Capsule, str, Capsule | None, tuple[int, int] | None]

class Dlpack:
    def __init__(
        self, table: object, plain_types: tuple[type, ...], to_capsule: object, /
    ) -> None: ...
