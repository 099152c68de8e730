"""The global settings that ops obey."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from ckconf._torch import tensors
from ckconf._torch.missing import POLICIES, needed_for, private, private_or

_Mode = TypeVar("_Mode")


@needed_for(POLICIES)
def _get_function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack() if torch._C._len_torch_function_stack() else []


@needed_for(POLICIES)
def _set_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def function_mode_of(kind: type[_Mode]) -> _Mode | None:
    """The innermost function mode of that kind that is on."""
    modes = _get_function_modes()
    return next((mode for mode in reversed(modes) if isinstance(mode, kind)), None) if modes else None


def remove_function_modes(package: str, later: Callable[..., None]) -> None:
    """Turn off the modes that a package defines. `later` is handed the call that puts them back."""
    later(_set_function_modes, modes := _get_function_modes())
    _set_function_modes([mode for mode in modes if not type(mode).__module__.startswith(package)])


def _native(name: str) -> Any:
    return private(f"torch._C.{name}", POLICIES)


_get_attention_order = _native("_get_sdp_priority_order")

# Getter and setter of each setting that a `with` block around forward can change, and ops then obey.
# The public forms are context managers that cost a hundred times as much, or have no getter.
OP_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (_get_function_modes, _set_function_modes),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_native("_get_flash_sdp_enabled"), _native("_set_sdp_use_flash")),
    (_native("_get_mem_efficient_sdp_enabled"), _native("_set_sdp_use_mem_efficient")),
    (_native("_get_math_sdp_enabled"), _native("_set_sdp_use_math")),
    (_native("_get_cudnn_sdp_enabled"), _native("_set_sdp_use_cudnn")),
    (_get_attention_order, _native("_set_sdp_priority_order")),
    (_native("_get_cudnn_enabled"), _native("_set_cudnn_enabled")),
    (_native("_get_cudnn_deterministic"), _native("_set_cudnn_deterministic")),
    (_native("_get_mkldnn_enabled"), _native("_set_mkldnn_enabled")),
    *(
        (
            partial(_native("_get_fp32_precision_getter"), *kind),
            partial(_native("_set_fp32_precision_setter"), *kind),
        )
        for kind in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
)


# Places in `OP_SETTINGS` of what torch sets by itself, once, in the first op that reads it. On an H100 the
# first attention call puts cuDNN first in the order of kernels.
LAZY_SETTINGS = [place for place, (get, _) in enumerate(OP_SETTINGS) if get is _get_attention_order]


_python_dispatch = private_or("torch.utils._python_dispatch", SimpleNamespace())
_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_mode_flags: Callable[[], Any] = (
    partial(itemgetter(*_MODE_FLAGS), vars(_python_dispatch)) if _MODE_FLAGS else tuple
)
_top_hooks = partial(_native("_autograd._top_saved_tensors_default_hooks"), True)


class ThreadState:
    """This thread's hooks and modes, for when an interrupt comes between entering one and leaving it."""

    __slots__ = ("_dispatch_modes", "_flags", "_function_modes", "_function_state", "_grad", "_hooks")

    @needed_for(POLICIES)
    def __init__(self) -> None:
        self._hooks = _top_hooks()
        self._dispatch_modes = torch._C._len_torch_dispatch_stack()
        self._flags = _mode_flags()
        self._function_modes = _get_function_modes()
        self._function_state = torch._C._get_torch_function_state()  # type: ignore[attr-defined]
        self._grad = torch.is_grad_enabled()

    @needed_for(POLICIES)
    def restore(self, error: BaseException) -> None:
        # A guard of torch's that was never left holds until it is freed.
        for frame, _ in walk_tb(error.__traceback__):
            if frame.f_globals is vars(tensors):
                frame.clear()
        while _top_hooks() not in (None, self._hooks):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        while torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
            torch._C._pop_torch_dispatch_stack(None)
        vars(_python_dispatch).update(zip(_MODE_FLAGS, self._flags, strict=True))
        torch._C._set_torch_function_state(self._function_state)  # type: ignore[attr-defined]
        _set_function_modes(())
        torch._C._set_grad_enabled(self._grad)
        _set_function_modes(self._function_modes)


@needed_for(POLICIES)
def parametrization_cache() -> tuple[int, dict[Any, Any]]:
    """The state of `parametrize.cached()`, which lives in two globals."""
    return parametrize._cache_enabled, parametrize._cache


@needed_for(POLICIES)
def set_parametrization_cache(state: tuple[int, dict[Any, Any]]) -> None:
    parametrize._cache_enabled, parametrize._cache = state
