"""One call of a head whose output is not computed, and what it takes to compute any rows of it later."""

import weakref
from collections.abc import Collection, Hashable
from contextlib import suppress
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
from ckconf.runtime.modes.chunked_loss.expression import Term
from ckconf.runtime.modes.tiling.call import RowCall, like_weight, refusing_obstacles
from ckconf.runtime.modes.tiling.dropout import draw_masks
from ckconf.runtime.modes.tiling.gradients import GradientSums
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.tiler import Tiler
from ckconf.runtime.modes.tiling.trace import RowFunction
from ckconf.runtime.region import Region
from ckconf.runtime.replay.fingerprint import fingerprint
from ckconf.runtime.replay.probe import ForeseenCopy, HostCopy, LazyCopy, OffloadedCopy, Probe
from ckconf.runtime.residency.offloaded import Offloaded
from ckconf.runtime.tensors import is_shape_only, is_strided, was_freed


@dataclass
class Uses:
    """What a loss did with one call's output. The next call expects the same."""

    statistics: dict[Hashable, Term] = field(default_factory=dict)  # reductions that take no other tensor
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
        self.stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.reductions = 0
        self.is_watched = False  # something wants the whole output's gradient
        self.has_second_order = False  # a gradient's own graph goes round the stand-in
        self.has_run_backward = False
        self._arrivals = Arrivals(-1)
        self._masks = draw_masks(function.dropouts, inputs[0])
        # FSDP may free a gathered weight as soon as its module returns, before any loss has run.
        is_sharded = is_managed_by_fsdp(call.module)
        self.weights = {
            place: _Weight(
                weight.detach().clone() if is_sharded else weight,
                is_copied=not (call.has_graph or is_sharded),
            )
            for place, weight in enumerate(self._originals)
            if place in function.read
            and (
                weight.requires_grad
                or type(weight) is nn.Parameter
                or type(weight) is Offloaded
                or (type(weight) is Tensor and is_sharded)
            )
        }
        self._input_bytes = sum(each.nbytes for each in inputs)
        snapshot.release_arguments()
        for guard in snapshot.inputs:
            guard.finish()
        snapshot.finish()
        for attributes, name, value in function.assignments:
            attributes[name] = value
        if call.has_values:
            live_heads().add(self)

    def tiler(self, *, may_wait: bool = False) -> Tiler:
        """A write through `.data` moves no version counter. Looking for one waits for the device."""
        snapshot, weights = self.call.snapshot, list(self._originals)
        may_wait |= not in_backward() and (
            self.device.type == "cpu" or self.has_run_backward or not self.call.has_graph
        )
        for place in self.function.read:
            if place not in self.weights:
                weights[place] = snapshot.state[place].restore()
            elif (values := self.weights[place].as_it_was(may_wait=may_wait)) is not None:
                weights[place] = like_weight(weights[place], values)
            else:
                raise stale(self.region, "one of its weights")
        inputs = [guard.contents() for guard in snapshot.inputs]
        tiler = Tiler(self.call, self.function, self.size, inputs, self._masks, self.call.stand_ins(weights))
        if in_backward():
            tiler.check_custom_backward()
        return tiler

    def check_for_backward(self) -> None:
        """The input's gradient may be computed already, and autograd would read these as they now are."""
        if self.function.saves_input:
            self.call.check_sources()
        if 0 in self.trained and any(weight.was_overwritten() for weight in self.weights.values()):
            raise stale(self.region, "one of its weights")

    def whole(self) -> Tensor:
        with refusing_obstacles(self.region):
            return self.tiler(may_wait=True).forward()

    def arrivals(self) -> Arrivals:
        if self._arrivals.backward != running_backward():  # an earlier one stopped short of the head
            self._arrivals = Arrivals(running_backward())
        return self._arrivals

    def take_arrivals(self) -> Arrivals:
        arrivals, self._arrivals = self.arrivals(), Arrivals(-1)
        self.has_run_backward = True
        return arrivals

    def settle(self, changing: Collection[int] = ()) -> None:
        """Compute the stand-ins that are left if they are small beside what they hold.

        Otherwise copy the weights with those ids to host memory, so that the output can still be read.
        """
        left = list(self.stand_ins.values())
        weights = [each for place, each in self.weights.items() if id(self._originals[place]) in changing]
        held = self._input_bytes + sum(
            each.nbytes // 16 for each in self.weights.values() if each.is_changed or each in weights
        )
        if sum(each.nbytes for each in left) <= held and all(each.may_be_settled() for each in left):
            with suppress(RecomputeError):  # it is raised again if they are read
                for each in left:
                    each.settle()
        for each in weights if self.stand_ins else ():
            each.copy_to_host()


class _Weight:
    """One that a head reads. A CPU's is shared lazily, and `is_copied` copies any other to the host."""

    def __init__(self, weight: Tensor, *, is_copied: bool) -> None:
        self._has_differed = False
        self._tensor, self._version, self.nbytes = (
            weight.detach(),
            version_of(weight),
            weight.numel() * weight.element_size(),
        )
        can_copy = is_strided(weight) and not is_shape_only(weight)
        lazy: Probe | None = LazyCopy.of(weight) if can_copy else None
        lazy = OffloadedCopy(weight) if type(weight) is Offloaded else lazy
        self._probe = lazy or (
            HostCopy(self._tensor) if can_copy and is_copied else Probe(fingerprint(weight))
        )
        self._foreseen = ForeseenCopy(weight) if is_copied and is_shape_only(weight) else None
        self._copy: Tensor | None = None

    @property
    def is_changed(self) -> bool:
        return self._copy is not None or version_of(self._tensor) != self._version or was_freed(self._tensor)

    def as_it_was(self, *, may_wait: bool) -> Tensor | None:
        """None if that is lost."""
        if self._copy is not None:
            return self._copy.to(self._tensor.device, non_blocking=True)
        is_cheap = isinstance(self._probe, LazyCopy | OffloadedCopy)
        if (may_wait or is_cheap) and not self.is_changed:
            self._has_differed = self._probe.differs_from(self._tensor)
        if not (self.is_changed or self._has_differed):
            return self._tensor
        return self._probe.contents()

    def was_overwritten(self) -> bool:
        return self._copy is None and self.as_it_was(may_wait=False) is not self._tensor

    def copy_to_host(self) -> None:
        if self._copy is None and (values := self.as_it_was(may_wait=self._tensor.is_cpu)) is not None:
            self._copy = values.to("cpu", copy=True, non_blocking=True)
            self._probe = Probe(None)


def stale(region: Region, what: str) -> RecomputeError:
    return RecomputeError(
        f"{region.label}: its output is computed when it is read, and {what} has been changed in place or "
        "freed since the forward. Read the output before that, or give this module `mode: none`.",
        region=region.spec.path,
    )


@cache
def live_heads() -> "weakref.WeakSet[Head]":
    """The heads whose output may yet be read, which every optimizer looks at before its step."""
    heads: weakref.WeakSet[Head] = weakref.WeakSet()

    def preserve(optimizer: torch.optim.Optimizer) -> None:
        for head in list(heads):
            if head.stand_ins:
                head.settle({id(each) for group in optimizer.param_groups for each in group["params"]})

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
