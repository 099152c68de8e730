"""Holds on to a saved tensor that forward changes through `.data`, which autograd does not notice.

Backward then reads the new values, and no replay, tape or offloaded copy would have those.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ckconf._torch.autograd import is_result_of_latest_kernel
from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import without_function_modes
from ckconf._torch.tensors import version_of
from ckconf.runtime.layout import Layout
from ckconf.runtime.saved.values import Held
from ckconf.runtime.tensors import ByStorage, is_parameter, is_strided

_GET, _SET = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class _Pinnable:
    def __init__(self, tensor: Tensor, held: Held) -> None:
        self.held, self.layout = held, Layout.of(tensor)
        # Of an op's own result autograd keeps the memory, and not the tensor.
        self.original = None if is_result_of_latest_kernel(tensor) else weakref.ref(tensor)
        self.pinned: Tensor | None = None

    def get(self) -> Tensor:
        return self.held.get() if self.pinned is None else self.pinned


# For all regions, since one may write to an input that the region before it has saved.
_saved: ByStorage[weakref.WeakSet[_Pinnable]] = ByStorage()


class DataWatcher(TorchFunctionMode):
    """On for the first run of a region whose code has `.data`. Call `finish` after."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = True
        self._aliases: list[tuple[Tensor, list[_Pinnable]]] = []

    @never_traced
    def pack(self, pack: Callable[[Tensor], Held], tensor: Tensor) -> Held:
        held = pack(tensor)
        with without_function_modes():
            if not (self.is_on and is_strided(tensor)) or is_parameter(tensor):
                return held
            pinnable = _Pinnable(tensor, held)
            (_saved.find(tensor) or _saved.add(tensor, weakref.WeakSet())).add(pinnable)
        return pinnable

    @never_traced
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not (self.is_on and function in (_GET, _SET) and is_strided(args[0])):
            return function(*args, **(kwargs or {}))
        saved, result = list(_saved.find(args[0]) or ()), function(*args)
        if function == _GET and saved:
            self._aliases.append((result, saved))
        for each in saved if function == _SET else ():
            if each.original is not None and each.original() is args[0]:
                each.pinned = args[0]
        return result

    def finish(self) -> None:
        with torch.no_grad():
            for data, saved in self._aliases:
                for each in saved if version_of(data) else ():
                    each.pinned = each.layout.over(data) if each.pinned is None else each.pinned
        self.is_on, self._aliases = False, []
