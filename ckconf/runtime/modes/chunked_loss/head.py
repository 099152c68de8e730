"""One call of a head whose output is not computed, and what it takes to compute any rows of it later."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckconf._torch.tensors import hidden_from_modes, version_of
from ckconf._torch.tiling import is_managed_by_fsdp, running_backward
from ckconf.errors import RecomputeError
from ckconf.runtime.modes.chunked_loss.expression import Node
from ckconf.runtime.modes.tiling.call import ModuleCall, stand_in
from ckconf.runtime.modes.tiling.dropout import draw_masks
from ckconf.runtime.modes.tiling.gradients import GradientSums
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.sizes import head_tile_rows
from ckconf.runtime.modes.tiling.tiler import RowFunction, Tiler
from ckconf.runtime.region import Region
from ckconf.runtime.tensors import is_shape_only, is_strided, was_freed

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Uses:
    """What a loss did with one call's output. The next call expects the same."""

    statistics: dict[Hashable, Node] = field(default_factory=dict)  # reductions that take no other tensor
    has_one_gradient: bool = True  # only the first reduction led to the loss


@dataclass
class Arrivals:
    """What the reductions have handed back so far in one backward."""

    backward: int
    sums: GradientSums = field(default_factory=GradientSums)
    jobs: list[Any] = field(default_factory=list)  # for one pass between them


def tile_size(region: Region, call: ModuleCall, rows: Tensor) -> int:
    return region.spec.rows or head_tile_rows(rows.shape[-1], call.weights)


class Head:
    def __init__(
        self, region: Region, call: ModuleCall, function: RowFunction, inputs: list[Tensor], is_linear: bool
    ) -> None:
        self.region, self.call, self.function, self.inputs = region, call, function, inputs
        self.is_linear = is_linear
        self.count, self.device = row_count(inputs[0]), function.device
        self.size = tile_size(region, call, inputs[0])
        self.tensors = [*inputs, *(call.weights[place] for place in function.trained)]
        self.needed = [tensor.requires_grad for tensor in self.tensors]
        self.is_trained = any(self.needed)
        self.expected: Uses | None = None
        self.uses = Uses()
        self.statistics: dict[Hashable, tuple[list[Tensor], np.ndarray]] = {}  # with the rows that are known
        self.stand_ins: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.reductions = 0
        self.is_watched = False  # something wants the whole output's gradient
        self.has_run_backward = False
        self._arrivals = Arrivals(-1)
        self._masks = draw_masks(function.dropouts, inputs[0])
        self._weights = self._hold_weights()
        self._watched = {place: _Watch(self._weights.get(place, w)) for place, w in enumerate(call.weights)}
        self._versions = list(map(version_of, inputs))
        if function.trained and call.has_values:
            _heads_to_preserve().add(self)

    def tiler(self) -> Tiler:
        self._check(contents=False)
        originals = self.call.weights
        weights = {
            place: stand_in(originals[place], held.to(originals[place].device, non_blocking=True))
            for place, held in self._weights.items()
        }
        return Tiler(self.region, self.call, self.function, self.size, self.inputs, self._masks, weights)

    def check_contents(self) -> None:
        """A write through `.data` moves no version counter. Looking for one waits for the device."""
        self._check(contents=True)

    def whole(self) -> Tensor:
        self.check_contents()
        return self.tiler().forward()

    def arrivals(self) -> Arrivals:
        if self._arrivals.backward != running_backward():  # an earlier one stopped short of the head
            self._arrivals = Arrivals(running_backward())
        return self._arrivals

    def take_arrivals(self) -> Arrivals:
        arrivals, self._arrivals = self.arrivals(), Arrivals(-1)
        self.has_run_backward = True
        return arrivals

    def preserve(self, changing: set[int]) -> None:
        """Copy the weights with those ids to host memory, so that the output can still be read."""
        for place in self.function.trained:
            watch = self._watched.get(place) if id(self.call.weights[place]) in changing else None
            if watch is not None and not watch.has_changed(contents=self.device.type == "cpu"):
                self._weights[place] = self._weights[place].to("cpu", copy=True, non_blocking=True)
                del self._watched[place]

    def stale(self, what: str) -> RecomputeError:
        return RecomputeError(
            f"{self.region.label}: its output is computed when it is read, and {what} has been changed in "
            "place or freed since the forward. Read the output before that, or give this module `mode: none`."
        )

    def _hold_weights(self) -> dict[int, Tensor]:
        # FSDP may free a gathered weight as soon as its module returns, before any loss has run.
        is_sharded = is_managed_by_fsdp(self.call.module)
        return {
            place: weight.detach().clone() if is_sharded else weight.detach()
            for place, weight in enumerate(self.call.weights)
            if place in self.function.trained or type(weight) in (Tensor, nn.Parameter)
        }

    def _check(self, *, contents: bool) -> None:
        if self._versions != list(map(version_of, self.inputs)):
            raise self.stale("its input")
        if any(watch.has_changed(contents=contents) for watch in self._watched.values()):
            raise self.stale("one of its weights")


class _Watch:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version, self._checksum = tensor, version_of(tensor), _checksum(tensor)

    def has_changed(self, *, contents: bool) -> bool:
        if version_of(self._tensor) != self._version or was_freed(self._tensor):
            return True
        now = _checksum(self._tensor) if contents else None
        with hidden_from_modes():
            return now is not None and self._checksum is not None and bool(now != self._checksum)


def _checksum(tensor: Tensor) -> Tensor | None:
    """Unlike a fingerprint, it stays on the device."""
    if not is_strided(tensor) or is_shape_only(tensor) or tensor.element_size() not in _INTEGER_OF_WIDTH:
        return None
    with hidden_from_modes():
        bits = tensor.detach().view(_INTEGER_OF_WIDTH[tensor.element_size()])
        return bits.sum(dtype=bits.dtype)


@cache
def _heads_to_preserve() -> "weakref.WeakSet[Head]":
    """The heads whose output may yet be read, which every optimizer looks at before its step."""
    heads: weakref.WeakSet[Head] = weakref.WeakSet()

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        for head in list(heads):
            if head.stand_ins:
                head.preserve({id(each) for group in optimizer.param_groups for each in group["params"]})

    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
    return heads
