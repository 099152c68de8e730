"""A compiled call in an estimate: its mode runs op by op, beside what one graph takes that single ops do not.

A graph's backward wants all that was offloaded before it begins, and returns all gradients as it ends.
It casts weights anew in each call. Autocast's cache is counted too, since only tracing would tell whether the
call falls back to running uncompiled, which fills it.
"""

import math
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.autograd import next_node_number, nodes_since, output_layouts_of
from ckconf._torch.releases import GRAPHS_FREE_COTANGENTS
from ckconf.runtime.call import Call
from ckconf.runtime.modes.tiling.call import without_autocast_cache
from ckconf.runtime.saved.holding import Watched
from ckconf.runtime.tensors import tensors_in
from ckconf.runtime.undo import Undo

_HEAVY = re.compile(r"[Mm]mBackward|Convolution|Attention")  # of autograd's nodes


def run_foreseen(call: Call, run_uncompiled: Callable[[Call], Any]) -> Any:
    start = next_node_number()
    shipped = call.keeper.shipped = []
    weights: list[Tensor] = list(call.module.parameters())
    # Until the call has shown which of them it casts.
    room = [torch.empty_like(each, dtype=torch.float16) for each in weights if _may_be_cached(each)]
    try:
        with Undo() as undo:
            without_autocast_cache(undo)
            output = run_uncompiled(call)
    finally:
        call.keeper.shipped = None
        room.clear()
    if nodes := nodes_since(start, tensors_in(output)):
        _fill_autocast_cache(nodes)
        backward = _Backward([weakref.ref(held) for _, held in shipped], weights, _last_split(nodes))
        nodes[-1].register_prehook(backward.begin)
        nodes[0].register_hook(backward.end)
    return output


def _may_be_cached(weight: Tensor) -> bool:
    is_cast = weight.dtype == torch.float32 and torch.is_autocast_enabled(weight.device.type)
    return is_cast and weight.requires_grad and torch.is_autocast_cache_enabled()


def _fill_autocast_cache(nodes: list[Any]) -> None:
    """With the weights that these nodes have cast, each by a product that has no elements."""
    for cast in (node for node in nodes if node.name() == "ToCopyBackward0"):
        weight = getattr(cast.next_functions[0][0], "variable", None)
        if weight is not None and weight.ndim and _may_be_cached(weight):
            weight.matmul(weight.new_empty(weight.shape[-1], 0))


def _last_split(nodes: list[Any]) -> int:
    """The bytes of the largest tensor that is split after the last heavy op, as a recurrent cell's gates are.

    One kernel recomputes from its parts and writes its gradient, where single ops would free it in between.
    """
    heavy = (place for place, node in enumerate(nodes) if _HEAVY.search(node.name()))
    splits = (output_layouts_of(node) for node in nodes[max(heavy, default=0) :] if "Split" in node.name())
    sizes = (sum(math.prod(shape) * dtype.itemsize for shape, dtype, _ in parts) for parts in splits)
    return max(sizes, default=0)


class _Backward:
    def __init__(self, shipped: list[weakref.ref[Watched]], weights: list[Tensor], room: int) -> None:
        self._shipped, self._weights, self._room = shipped, weights, room
        self._taken: list[Tensor] = []

    def begin(self, cotangents: Any) -> None:
        self._taken = [held.get() for reference in self._shipped if (held := reference()) is not None]
        # A first gradient is counted as it is, since it stays.
        self._taken += [torch.empty_like(each) for each in self._weights if each.grad is not None]
        if self._room:
            cotangent = next(each for each in cotangents if each is not None)
            self._taken.append(cotangent.new_empty(self._room, dtype=torch.uint8))
        if not GRAPHS_FREE_COTANGENTS:
            self._taken += cotangents

    def end(self, *_: Any) -> None:
        self._taken = []
