"""A compiled call in an estimate: its mode runs op by op, beside what one graph takes that single ops do not.

A graph's backward wants all that was offloaded before it begins, and returns all gradients as it ends.
Its casts of weights stay out of autocast's cache.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.autograd import next_node_number, nodes_since
from ckconf.runtime.call import Call
from ckconf.runtime.modes.tiling.call import without_autocast_cache
from ckconf.runtime.saved.holding import Watched
from ckconf.runtime.tensors import tensors_in
from ckconf.runtime.undo import Undo


def run_foreseen(call: Call, run_uncompiled: Callable[[Call], Any]) -> Any:
    start = next_node_number()
    shipped = call.keeper.shipped = []
    try:
        with Undo() as undo:
            without_autocast_cache(undo)
            output = run_uncompiled(call)
    finally:
        call.keeper.shipped = None
    if nodes := nodes_since(start, tensors_in(output)):
        backward = _Backward([weakref.ref(held) for _, held in shipped], list(call.module.parameters()))
        nodes[-1].register_prehook(backward.begin)
        nodes[0].register_hook(backward.end)
    return output


class _Backward:
    def __init__(self, shipped: list[weakref.ref[Watched]], weights: list[Tensor]) -> None:
        self._shipped, self._weights = shipped, weights
        self._taken: list[Tensor] = []

    def begin(self, *_: Any) -> None:
        self._taken = [held.get() for reference in self._shipped if (held := reference()) is not None]
        # A first gradient is counted as it is, since it stays.
        self._taken += [torch.empty_like(each) for each in self._weights if each.grad is not None]

    def end(self, *_: Any) -> None:
        self._taken = []
