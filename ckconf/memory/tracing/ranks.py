"""Books the buffers of DDP and FSDP2 at the moments when the real ones come and go."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from math import prod
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.ops import tree_flatten, tree_unflatten
from ckconf.memory.results import Phase
from ckconf.memory.state import dense_parts
from ckconf.memory.tracing.layout import Layout
from ckconf.memory.tracing.ledger import Allocation, Kind
from ckconf.memory.tracing.parallel import Sharding
from ckconf.memory.tracing.phantom import Phantom, cell_of
from ckconf.memory.tracing.tracer import Call
from ckconf.memory.tracing.twin import Twin
from ckconf.memory.tracing.whereabouts import ROOT

_GATHERING, _REDUCING = -1, -2  # FSDP's side streams, each of which has a cache of its own


class Rank:
    """A process that trains alone. `enter` is told of each phase, and of None between steps."""

    def enter(self, phase: Phase | None) -> None:
        pass


def rank_for(twin: Twin) -> Rank:
    kinds: dict[str | None, Any] = {"ddp": _Replica, "fsdp": _Shard}
    kind = kinds.get(twin.parallelism.kind)
    return Rank() if kind is None else kind(twin)


class _Replica(Rank):
    """DDP holds buckets as large as all the gradients, from start to end."""

    def __init__(self, twin: Twin) -> None:
        for parameter in twin.model.parameters():
            if parameter.requires_grad:
                weight = cell_of(next(dense_parts([parameter]))).allocation
                twin.tracer.ledger.allocate(parameter.nbytes, "communication", weight.module, weight.device)
                if twin.parallelism.gradients_in_buckets:
                    parameter.register_post_accumulate_grad_hook(partial(_move_to_bucket, twin))


def _move_to_bucket(twin: Twin, parameter: Tensor) -> None:
    assert parameter.grad is not None
    twin.tracer.ledger.release(cell_of(parameter.grad).allocation)


@dataclass(eq=False)
class _Unit:
    path: str
    sharding: Sharding
    weights: dict[Tensor, tuple[Layout, Layout]] = field(default_factory=dict)  # sharded, and gathered
    gather_buffer: Allocation | None = None  # an all-gather that has begun
    gathered: Allocation | None = None
    gradients: Allocation | None = None  # this rank's shard of them
    with_gradient: set[Tensor] = field(default_factory=set)
    in_backward: bool = False
    forward_turns: list[int] = field(default_factory=list)


class _Shard(Rank):
    """Follows `fully_shard`: gather a unit's weights to run it, prefetch in backward, then reduce-scatter.

    The phantoms have their whole shape in forward and backward, but are booked at a shard's size.
    """

    def __init__(self, twin: Twin) -> None:
        self._ledger = twin.tracer.ledger
        self._device = twin.tracer.device.index or 0
        self._ranks = twin.parallelism.world_size
        self._through_gloo = twin.tracer.target.kind == "cpu"
        self._phase: Phase | None = None
        self._forward_order: list[_Unit] = []
        self._last_gather: Allocation | None = None
        self._last_reduce: Allocation | None = None
        self._units: list[_Unit] = []
        taken: set[Tensor] = set()
        for module, sharding in reversed(twin.parallelism.units.items()):
            unit = _Unit(twin.paths.get(module) or ROOT, sharding)
            for weight in dense_parts(module.parameters()):
                if weight not in taken and weight.dim():
                    taken.add(weight)
                    self._shard(unit, weight)
            module.register_forward_pre_hook(partial(self._before_forward, unit), with_kwargs=True)
            module.register_forward_hook(partial(self._after_forward, unit))
            self._units.append(unit)
        self._show(gathered=False)
        self._owners = {cell_of(weight): unit for unit in self._units for weight in unit.weights}
        self._replayed: _Unit | None = None
        twin.tracer.observers.append(self._after_op)

    def _shard(self, unit: _Unit, weight: Tensor) -> None:
        whole = Layout.of(weight)
        shard = whole._replace(shape=(-(-whole.shape[0] // self._ranks), *whole.shape[1:]))
        if weight.is_floating_point():
            whole = whole._replace(dtype=unit.sharding.param_dtype or whole.dtype)
        unit.weights[weight] = shard, whole
        cell = cell_of(weight)
        self._ledger.release(cell.allocation)
        cell.allocation = self._ledger.allocate(
            shard.nbytes, "parameters", cell.allocation.module, self._device
        )

    def _show(self, *, gathered: bool) -> None:
        for unit in self._units:
            for weight, layouts in unit.weights.items():
                weight.grad = None
                weight.data = Phantom.viewing(layouts[gathered], weight)
                if not gathered and weight in unit.with_gradient:
                    weight.grad = Phantom.viewing(layouts[gathered], weight)

    def enter(self, phase: Phase | None) -> None:
        if self._phase == "backward":
            self._finish_backward()
        self._last_gather = self._release(self._last_gather)
        if phase is None:
            for unit in self._units:
                unit.gradients = self._release(unit.gradients)
                unit.with_gradient.clear()
        if phase != "backward":
            self._show(gathered=phase == "forward")
        self._phase = phase

    def _before_forward(self, unit: _Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._gather(unit)
        inputs = args, kwargs
        if dtype := unit.sharding.param_dtype:
            inputs = _with_tensors(inputs, lambda x: x.to(dtype) if x.is_floating_point() else x)
        if torch.is_grad_enabled() and not unit.in_backward and (needing := _needing_gradients(inputs)):
            watched = iter(_OnBackward.apply(partial(self._after_backward, unit), *needing))
            inputs = _with_tensors(inputs, lambda x: next(watched) if x.requires_grad else x)
        return inputs

    def _after_forward(self, unit: _Unit, module: nn.Module, args: Any, output: Any) -> None:
        if unit.in_backward:
            return
        if self._phase == "forward":
            if unit.sharding.reshard_after_forward:
                unit.gathered = self._release(unit.gathered)
            unit.forward_turns.append(len(self._forward_order))
            self._forward_order.append(unit)
        for tensor in _needing_gradients(output):
            tensor.register_hook(partial(self._before_backward, unit))

    def _after_op(self, call: Call) -> None:
        """A group replays blocks whose backward has not begun, and gathers each for just that long."""
        if self._replayed is not None and not (call.replaying or "").startswith(self._replayed.path):
            self._end_replay()
        if call.replaying is not None:
            for tensor in call.inputs:
                unit = self._owners.get(cell_of(tensor))
                if unit is not None and unit.gathered is None:
                    self._end_replay()
                    self._gather(unit)
                    self._replayed = unit

    def _end_replay(self) -> None:
        unit, self._replayed = self._replayed, None
        if unit is not None and not unit.in_backward:
            unit.gathered = self._release(unit.gathered)

    def _before_backward(self, unit: _Unit, grad: Tensor) -> None:
        if not unit.in_backward:
            unit.in_backward = True
            self._gather(unit)
            if unit.forward_turns and (turn := unit.forward_turns.pop()):
                self._begin_gather(self._forward_order[turn - 1])

    def _after_backward(self, unit: _Unit) -> None:
        unit.in_backward = False
        unit.gathered = self._release(unit.gathered)
        self._last_reduce = self._release(self._last_reduce)
        ready = {weight: layouts for weight, layouts in unit.weights.items() if weight.grad is not None}
        if not ready:
            return
        nbytes = sum(
            prod(shard.shape) * (unit.sharding.reduce_dtype or whole.dtype).itemsize
            for shard, whole in ready.values()
        )
        self._last_reduce = self._allocate(nbytes * self._ranks, "communication", unit)
        for weight in ready:
            weight.grad = None
        reduced = self._allocate(
            sum(shard.nbytes for shard, _ in ready.values()), "gradients", unit, _REDUCING
        )
        if self._through_gloo and self._ranks > 1:  # which all-reduces a copy of the whole
            self._ledger.flash(nbytes * self._ranks, "communication", unit.path)
        unit.with_gradient.update(ready)
        if unit.gradients is None:
            unit.gradients = reduced
        else:
            self._release(reduced)

    def _finish_backward(self) -> None:
        self._end_replay()
        for unit in reversed(self._units):
            self._after_backward(unit)
            unit.gather_buffer = self._release(unit.gather_buffer)
            unit.forward_turns.clear()
        self._last_reduce = self._release(self._last_reduce)
        self._forward_order.clear()

    def _gathered_bytes(self, unit: _Unit) -> int:
        return self._ranks * sum(prod(s.shape) * whole.dtype.itemsize for s, whole in unit.weights.values())

    def _begin_gather(self, unit: _Unit) -> None:
        if unit.gathered is None and unit.gather_buffer is None and self._ranks > 1:
            unit.gather_buffer = self._allocate(self._gathered_bytes(unit), "communication", unit, _GATHERING)
            if self._through_gloo:  # which gathers into a buffer of its own
                self._ledger.flash(self._gathered_bytes(unit), "communication", unit.path)

    def _gather(self, unit: _Unit) -> None:
        if unit.gathered is not None:
            return
        self._begin_gather(unit)
        self._last_gather = self._release(self._last_gather)
        unit.gathered = self._allocate(self._gathered_bytes(unit), "parameters", unit)
        # Forward keeps the buffer until the next unit's all-gather has begun, so that the two overlap.
        self._last_gather = (
            unit.gather_buffer if self._phase == "forward" else self._release(unit.gather_buffer)
        )
        unit.gather_buffer = None

    def _allocate(self, nbytes: int, kind: Kind, unit: _Unit, stream: int = 0) -> Allocation:
        allocation = self._ledger.allocate(nbytes, kind, unit.path, self._device, stream)
        self._ledger.clock += 1
        return allocation

    def _release(self, allocation: Allocation | None) -> Allocation | None:
        if allocation is not None:
            self._ledger.release(allocation)
        return None


def _with_tensors(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Maps the tensors that FSDP finds: those in a pytree, and in dataclasses."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if is_dataclass(leaf) and not isinstance(leaf, type):
            old = {each.name: getattr(leaf, each.name, None) for each in fields(leaf)}
            if (new := _with_tensors(old, function)) is not old:
                leaf = copy(leaf)
                for name, value in new.items():
                    object.__setattr__(leaf, name, value)
        return leaf

    leaves, structure = tree_flatten(tree)
    results = list(map(changed, leaves))
    return tree if all(map(is_, results, leaves)) else tree_unflatten(results, structure)


def _needing_gradients(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _with_tensors(tree, note)
    return [tensor for tensor in found if tensor.requires_grad]


class _OnBackward(torch.autograd.Function):
    """Calls back once the gradients of all its inputs are ready."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.callback()
        return None, *grads
