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

from ckconf._torch.autograd import in_backward
from ckconf._torch.compiler import never_compiled
from ckconf._torch.tensors import version_of
from ckconf._torch.tiling import is_managed_by_fsdp, running_backward
from ckconf.errors import RecomputeError
from ckconf.runtime.modes.chunked_loss.expression import Node
from ckconf.runtime.modes.tiling.call import RowCall, like_weight, refusing_obstacles
from ckconf.runtime.modes.tiling.dropout import draw_masks
from ckconf.runtime.modes.tiling.gradients import GradientSums
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.tiler import Tiler
from ckconf.runtime.modes.tiling.trace import RowFunction
from ckconf.runtime.region import Region
from ckconf.runtime.replay.fingerprint import differing, fingerprint
from ckconf.runtime.tensors import was_freed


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


class Head:
    def __init__(self, call: RowCall, function: RowFunction, size: int, *, is_linear: bool) -> None:
        snapshot = call.snapshot
        inputs, self._originals = snapshot.input_tensors, snapshot.state_tensors
        self.region, self.call, self.function, self.size = call.region, call, function, size
        self.is_linear, self.device = is_linear, function.device
        self.leading, self.count = inputs[0].shape[:-1], row_count(inputs[0])
        self.trained = {number: [*inputs, *self._originals][number] for number in function.trained}
        self.is_trained = bool(self.trained)
        self.trains_weights = max(self.trained, default=0) >= len(inputs)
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
        self._watched = {place: _Watch(weight) for place, weight in self._weights.items()}
        snapshot.release_arguments()
        for guard in snapshot.inputs:
            guard.finish()
        snapshot.finish()
        for attributes, name, value in function.assignments:
            attributes[name] = value
        if call.has_values and any(self._originals[place].requires_grad for place in self._weights):
            heads_to_preserve().add(self)

    def tiler(self) -> Tiler:
        self._check(contents=False)
        snapshot, weights = self.call.snapshot, list(self._originals)
        for place in self.function.read:
            if (held := self._weights.get(place)) is None:
                weights[place] = snapshot.state[place].restore()
            else:
                weights[place] = like_weight(
                    weights[place], held.to(weights[place].device, non_blocking=True)
                )
        inputs = [guard.contents() for guard in snapshot.inputs]
        tiler = Tiler(self.call, self.function, self.size, inputs, self._masks, self.call.stand_ins(weights))
        if in_backward():
            tiler.check_custom_backward()
        return tiler

    def check_contents(self) -> None:
        """A write through `.data` moves no version counter. Looking for one waits for the device."""
        self._check(contents=True)

    def whole(self) -> Tensor:
        self.check_contents()
        with refusing_obstacles(self.region):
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
        for place, watch in list(self._watched.items()):
            if id(self._originals[place]) in changing and not watch.has_changed(
                contents=self.device.type == "cpu"
            ):
                self._weights[place] = self._weights[place].to("cpu", copy=True, non_blocking=True)
                del self._watched[place]

    def _hold_weights(self) -> dict[int, Tensor]:
        # FSDP may free a gathered weight as soon as its module returns, before any loss has run.
        is_sharded = is_managed_by_fsdp(self.call.module)
        weights = {place: self._originals[place] for place in self.function.read}
        return {
            place: weight.detach().clone() if is_sharded else weight.detach()
            for place, weight in weights.items()
            if weight.requires_grad or type(weight) is nn.Parameter or (type(weight) is Tensor and is_sharded)
        }

    def _check(self, *, contents: bool) -> None:
        if any(watch.has_changed(contents=contents) for watch in self._watched.values()):
            raise stale(self.region, "one of its weights")


class _Watch:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version, self._before = tensor, version_of(tensor), fingerprint(tensor)

    def has_changed(self, *, contents: bool) -> bool:
        if version_of(self._tensor) != self._version or was_freed(self._tensor):
            return True
        return contents and bool(differing([(self._before, fingerprint(self._tensor))]))


def stale(region: Region, what: str) -> RecomputeError:
    return RecomputeError(
        f"{region.label}: its output is computed when it is read, and {what} has been changed in place or "
        "freed since the forward. Read the output before that, or give this module `mode: none`."
    )


@cache
def heads_to_preserve() -> "weakref.WeakSet[Head]":
    """The heads whose output may yet be read, which every optimizer looks at before its step."""
    heads: weakref.WeakSet[Head] = weakref.WeakSet()

    def preserve(optimizer: torch.optim.Optimizer) -> None:
        for head in list(heads):
            if head.stand_ins:
                head.preserve({id(each) for group in optimizer.param_groups for each in group["params"]})

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        preserve(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return None

        def then_preserve(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            preserve(optimizer)
            return loss

        return (
            (args, kwargs | {"closure": then_preserve})
            if "closure" in kwargs
            else ((args[0], then_preserve, *args[2:]), kwargs)
        )

    register_optimizer_step_pre_hook(never_compiled(before_step))
    return heads
