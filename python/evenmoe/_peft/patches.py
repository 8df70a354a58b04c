"""All that reaches into peft. Modules that evenmoe does not run keep peft's own methods.

peft's one extension point, a config's custom modules, needs a call by the user, is not saved with
an adapter, and finds only parameters. So a few of its methods are wrapped.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from evenmoe._peft.adapters import offered
from evenmoe._peft.targets import Matrix, as_plain, description_of, packed_names, stand_in
from evenmoe._torch.library import error_message

_TESTED = "0.21", "0.22"
_EITHER = " or ".join(_TESTED)
_OPERATION = "peft"
_installing = threading.Lock()


def watch_for_peft() -> None:
    """peft may be imported later. It registers a model as a submodule before it adapts that."""
    _watch()
    _install_if_imported()


@functools.cache
def _watch() -> None:
    nn.modules.module.register_module_module_registration_hook(_install_if_imported)


def _install_if_imported(*_: object) -> None:
    lora = sys.modules.get("peft.tuners.lora")
    # An import that fails removes the package, but leaves the submodules that it had loaded.
    is_imported = hasattr(lora, "LoraModel") and "peft" in sys.modules
    if not is_imported or hasattr(lora, "_evenmoe_installed"):
        return
    with _installing:
        if not hasattr(lora, "_evenmoe_installed"):
            _install(vars(lora)["LoraModel"], vars(lora).get("ParamWrapper"))
            vars(lora)["_evenmoe_installed"] = True


def _install(tuner: Any, wrapper: Any) -> None:
    if not _release().startswith(tuple(f"{each}." for each in _TESTED)):
        _wrap(tuner, "inject_adapter", _inject_untested)
        return
    _wrap(tuner, "inject_adapter", _inject)
    _wrap(tuner, "_check_merge_allowed", _check_merges)
    _wrap(wrapper, "get_param", _get_param)
    _wrap(wrapper, "_activate_lora", _activate)
    _wrap(wrapper, "merge", _merge)


def _release() -> str:
    return str(sys.modules["peft"].__version__)


def _wrap(kind: Any, name: str, replacement: Callable[..., Any]) -> None:
    own = getattr(kind, name)

    @functools.wraps(own)
    def method(self: Any, *args: Any, **named: Any) -> Any:
        return replacement(own, self, *args, **named)

    setattr(kind, name, method)


def _matrix_of(wrapper: Any) -> Matrix | None:
    return description_of(wrapper.get_base_layer()).get(wrapper.parameter_name)


def _inject(own: Any, tuner: Any, *args: Any, **named: Any) -> Any:
    with as_plain(tuner.model):
        return own(tuner, *args, **named)


def _inject_untested(own: Any, tuner: Any, *args: Any, **named: Any) -> Any:
    """peft's own way is right for plain weights. It would skip packed ones, or add to codes."""
    _check_untested(tuner)
    result = own(tuner, *args, **named)
    if _check_untested(tuner):  # Again, since it turns some target_modules into parameters.
        message = f"evenmoe fuses the adapters of peft {_EITHER}, and not those of {_release()}"
        warnings.warn(f"{message}, which will build a full-size update at every step", stacklevel=1)
    return result


def _check_untested(tuner: Any) -> bool:
    """Whether any of our matrices is targeted."""
    lists = (getattr(each, "target_parameters", None) or () for each in tuner.peft_config.values())
    endings, found = tuple(f".{name}" for names in lists for name in names), False
    for path, module in tuner.model.named_modules():
        for name, matrix in description_of(module).items():
            key = f".{path}.{name}".replace(".base_layer", "")
            if matrix is not None and key.endswith(endings):
                found = True
                if matrix.packed:
                    rule = f"be {_EITHER}, which are tested, to adapt packed {key[1:]}"
                    raise ValueError(error_message(_OPERATION, "its release", rule, _release()))
    return found


def _get_param(own: Any, wrapper: Any) -> Any:
    if (matrix := _matrix_of(wrapper)) is None or matrix.packed is None:
        return own(wrapper)
    return stand_in(wrapper.get_base_layer(), wrapper.parameter_name, matrix.packed)


def _activate(own: Any, wrapper: Any, active_adapters: list[str]) -> Any:
    matrix, names = _matrix_of(wrapper), [n for n in active_adapters if n in wrapper.lora_A]
    if matrix is None or not names:
        return own(wrapper, active_adapters)
    if type(wrapper).__module__.startswith("peft."):
        return offered(wrapper, names, matrix)
    if matrix.packed:  # A subclass may define another update.
        argument, rule = f"the wrapper of packed {wrapper.parameter_name}", "be peft's own"
        raise TypeError(error_message(_OPERATION, argument, rule, type(wrapper).__name__))
    return own(wrapper, active_adapters)


def _check_merges(own: Any, tuner: Any) -> None:
    """Before any layer is merged."""
    own(tuner)
    for module in tuner.model.modules():
        if isinstance(module, sys.modules["peft.tuners.lora"].ParamWrapper):
            _check_merge(module)


def _merge(own: Any, wrapper: Any, *args: Any, **named: Any) -> Any:
    _check_merge(wrapper)
    return own(wrapper, *args, **named)


def _check_merge(wrapper: Any) -> None:
    if (name := wrapper.parameter_name) in packed_names(wrapper.get_base_layer()):
        rule = "hold floats (keep the adapter apart, or merge it into the dequantised model)"
        got = "packed weights, whose rounding would lose the update"
        raise TypeError(error_message("merging an adapter", name, rule, got))
