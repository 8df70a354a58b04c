"""Stands in for SGLang's compiled kernels, which it imports even where it runs plain PyTorch."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Absent(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*_, **__):
            raise NotImplementedError(f"{self.__name__}.{name} is only a stand-in")

        return kernel


class _Submodules:
    def find_spec(self, name, *_):
        is_ours = name.startswith("sgl_kernel.") and "scalar_type" not in name  # It has its own.
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return _Absent(spec.name)

    def exec_module(self, _):
        pass


__path__ = []
sys.modules[__name__].__class__ = _Absent
sys.meta_path.append(_Submodules())
