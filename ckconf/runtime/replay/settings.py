"""The thread's and the process's settings that decide what an op computes."""

import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from ckconf._torch.modules import get_global_hooks, set_global_hooks
from ckconf._torch.ops import has_autocast_kernel
from ckconf._torch.settings import LAZY_SETTINGS, OP_SETTINGS
from ckconf.runtime.replay.code import home_of, is_own_module
from ckconf.runtime.undo import Undo


def _diffusers_backends() -> Any:
    return getattr(sys.modules.get("diffusers.models.attention_dispatch"), "_AttentionBackendRegistry", None)


def _get_diffusers_backend() -> Any:
    """What `diffusers.attention_backend` sets."""
    return getattr(_diffusers_backends(), "_active_backend", None)


def _set_diffusers_backend(backend: Any) -> None:
    if backend is not None:
        _diffusers_backends()._active_backend = backend


def _is_own_hook(hook: Any) -> bool:
    return is_own_module(home_of(hook))


_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    *OP_SETTINGS,
    (_get_diffusers_backend, _set_diffusers_backend),
    (partial(get_global_hooks, _is_own_hook), partial(set_global_hooks, _is_own_hook)),
)
_GETTERS = [get for get, _ in _SETTINGS]
_accelerator = torch.accelerator.current_accelerator()
_AUTOCAST_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


def _autocast_state() -> list[tuple[str, torch.dtype, bool, bool]]:
    cache = torch.is_autocast_cache_enabled()
    return [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), cache)
        for device in _AUTOCAST_DEVICES
    ]


def suspended_autocast(op_name: str) -> list[str]:
    """In a `__torch_dispatch__`: the devices whose autocast the op's own ops would obey, and that is off."""
    devices = []
    # It raises if Python called the mode directly, which suspends nothing.
    with suppress(RuntimeError), torch.overrides.enable_reentrant_dispatch():
        devices = [device for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)]
    return [
        device
        for device in devices
        if not (torch.is_autocast_enabled(device) or has_autocast_kernel(op_name, device))
    ]


def with_autocast(devices: list[str], function: Callable[..., Any], *args: Any) -> Any:
    with Undo() as undo:
        for device in devices:
            undo.callback(torch.set_autocast_enabled, device, False)
            torch.set_autocast_enabled(device, True)
        return function(*args)


class OpSettings:
    """Autocast, function modes, the choice of attention kernels and the like, as they are now."""

    __slots__ = ("_autocast", "_values")

    def __init__(self) -> None:
        self._autocast = _autocast_state()
        self._values = list(map(operator.call, _GETTERS))

    @property
    def state(self) -> tuple[Any, ...]:
        """Equal for equal settings."""
        return self._autocast, self._values

    def read_lazy_ones(self) -> None:
        """Call after the first run, which may have made torch set them. It will not do so again."""
        for place in LAZY_SETTINGS:
            self._values[place] = _GETTERS[place]()

    def restore(self, undo: Undo) -> None:
        """Put them back until `undo`, which also mends what a replay that stops early leaves changed."""
        if self._autocast != (present := _autocast_state()):
            undo.callback(_set_autocast, present)
            _set_autocast(self._autocast)
        values = list(map(operator.call, _GETTERS))
        undo.callback(_assign, values)
        if values != self._values:
            _assign(self._values)


def _set_autocast(state: list[tuple[str, torch.dtype, bool, bool]]) -> None:
    """As entering or leaving `torch.autocast` does, but safe to repeat after an interrupt."""
    for device, dtype, is_enabled, caches in state:
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_cache_enabled(caches)
    torch.autocast_increment_nesting()
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


def _assign(values: list[Any]) -> None:
    present = list(map(operator.call, _GETTERS))
    if present != values:
        for (_, set_), value, old in zip(_SETTINGS, values, present, strict=True):
            if value != old:
                set_(value)
