"""One call of a head whose output is not computed, and what it takes to compute any rows of it later."""

import weakref
from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckconf._torch.autograd import in_backward, in_torchs_checkpoint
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
from ckconf.runtime.tensors import (
    has_foreign_memory,
    is_plain_parameter,
    is_shape_only,
    is_strided,
    storage_of,
    was_freed,
)


@dataclass
class Uses:
    """What a loss did with one call's output. The next call expects the same."""

    statistics: dict[Hashable, Term] = field(default_factory=dict)  # reductions that take no other tensor
    has_one_gradient: bool = True  # only the first reduction led to the loss


@dataclass
class Arrivals:
    """What the reductions have handed back so far in one backward.

    They travel to the head's node on an empty gradient, their ticket. So whoever records a node's gradients
    to run it again, as a zero-bubble pipeline does for the weights, has recorded these too.
    """

    backward: int
    sums: GradientSums = field(default_factory=GradientSums)
    jobs: list[Any] = field(default_factory=list)  # for one pass between them
    has_ticket: bool = False


class Head:
    inlet: "weakref.ref[Tensor]"  # the result of its node that takes a ticket. That node holds the head.

    def __init__(self, call: RowCall, function: RowFunction, size: int, *, is_linear: bool) -> None:
        snapshot = call.snapshot
        inputs, self._originals = snapshot.input_tensors, snapshot.state_tensors
        self.region, self.call, self.function, self.size = call.region, call, function, size
        self.is_linear, self.device = is_linear, function.device
        self.leading, self.count = inputs[0].shape[:-1], row_count(inputs[0])
        self.trained = dict(zip(function.trained, call.tensors(function.trained), strict=True))
        self.is_trained = bool(self.trained)
        self.trains_weights = max(self.trained, default=0) >= len(inputs)
        self.expected: Uses | None = None
        self.uses = Uses()
        self.statistics: dict[Hashable, tuple[list[Tensor], np.ndarray]] = {}  # with the rows that are known
        self.stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.reductions = 0
        self.is_checkpointed = in_torchs_checkpoint()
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
                or is_plain_parameter(weight)
                or type(weight) is Offloaded
                or (type(weight) is Tensor and is_sharded)
            )
        }
        self._input_bytes = sum(each.nbytes for each in inputs)
        snapshot.release_arguments()
        for guard, each in zip(snapshot.inputs, inputs, strict=True):
            # With gradients off a program may reuse its input, and NumPy can write to its own memory unseen.
            if not call.has_graph or (call.has_values and has_foreign_memory(each)):
                guard.take_copy()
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

    def ticket(self) -> Tensor | None:
        """A reduction's gradient for the inlet. Only the first in a backward gets one, so none are added."""
        if (arrivals := self.arrivals()).has_ticket:
            return None
        ticket = torch.empty(0, dtype=torch.float32, device=self.device)
        arrivals.has_ticket, vars(ticket)["arrivals"] = True, arrivals
        return ticket

    def take_arrivals(self, ticket: Tensor | None) -> Arrivals:
        self._arrivals, self.has_run_backward = Arrivals(-1), True
        if ticket is None:
            return Arrivals(-1)
        if "arrivals" not in vars(ticket):
            raise self.region.refusal(
                "the gradient that its loss sent to its node was replaced on the way", "Use `mode: none`"
            )
        return vars(ticket)["arrivals"]

    def weights_changed_by(self, optimizer: torch.optim.Optimizer) -> list["_Weight"]:
        """Its own, and any that this call trains, since it may hold master copies of them, as ZeRO's does."""
        own = {id(each) for group in optimizer.param_groups for each in group["params"]}
        trained = set(map(id, self.trained.values()))
        return [
            each
            for place, each in self.weights.items()
            if id(original := self._originals[place]) in own
            or (id(original) in trained and each.shares_memory_with(original))
        ]

    def settle(self, changing: Collection["_Weight"] = ()) -> None:
        """Compute the stand-ins that are left if they are small beside what they hold.

        Otherwise copy the weights that are `changing` to host memory, so that the output can still be read.
        """
        left = list(self.stand_ins.values())
        held = self._input_bytes + sum(
            each.nbytes // 16 for each in self.weights.values() if each.is_changed or each in changing
        )
        if sum(each.nbytes for each in left) <= held and all(each.may_be_settled() for each in left):
            with suppress(RecomputeError):  # it is raised again if they are read
                for each in left:
                    each.settle()
        for each in changing if self.stand_ins else ():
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

    def shares_memory_with(self, weight: Tensor) -> bool:
        return storage_of(weight) is storage_of(self._tensor)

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
                head.settle(head.weights_changed_by(optimizer))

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
