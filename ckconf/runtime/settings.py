"""The thread's and the process's settings that decide what an op computes."""

import operator
from contextlib import ExitStack
from typing import Any

import torch

from ckconf._torch.settings import LAZY_SETTINGS, OP_SETTINGS

_GETTERS = [get for get, _ in OP_SETTINGS]
_accelerator = torch.accelerator.current_accelerator()
_AUTOCAST_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


def _autocast_state() -> list[tuple[str, torch.dtype, bool, bool]]:
    cache = torch.is_autocast_cache_enabled()
    return [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), cache)
        for device in _AUTOCAST_DEVICES
    ]


class Settings:
    """Autocast, function modes, the choice of attention kernels and the like, as they are now."""

    __slots__ = ("_autocast", "_values")

    def __init__(self) -> None:
        self._autocast = _autocast_state()
        self._values = list(map(operator.call, _GETTERS))

    def read_lazy_ones(self) -> None:
        """Call after the first run, which may have made torch set them. It will not do so again."""
        for place in LAZY_SETTINGS:
            self._values[place] = _GETTERS[place]()

    def restore(self, undo: ExitStack) -> None:
        """Put them back until `undo`, which also mends what a replay that stops early leaves changed."""
        if self._autocast != (present := _autocast_state()):
            for then, now in zip(self._autocast, present, strict=True):
                if then != now:
                    undo.enter_context(torch.autocast(*then))
        undo.callback(_assign, _assign(self._values))


def _assign(values: list[Any]) -> list[Any]:
    """Returns what they were."""
    present = list(map(operator.call, _GETTERS))
    if present != values:
        for (_, set_), value, old in zip(OP_SETTINGS, values, present, strict=True):
            if value != old:
                set_(value)
    return present
