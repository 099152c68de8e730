"""The thread's and the process's settings that decide what an op computes."""

from contextlib import ExitStack

import torch

from ckconf._torch import OP_SETTINGS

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
        self._values = [get() for get, _ in OP_SETTINGS]

    def restore(self, undo: ExitStack) -> None:
        for then, now in zip(self._autocast, _autocast_state(), strict=True):
            if then != now:
                undo.enter_context(torch.autocast(*then))
        for (get, set_), value in zip(OP_SETTINGS, self._values, strict=True):
            if (present := get()) != value:
                undo.callback(set_, present)
                set_(value)
