"""`mode: reentrant`: run forward with gradients off, and again inside a nested backward.

That loses any gradient which leaves a call other than by its return value, and says nothing. So a
region's first step runs as `full`, on trial, and only a region that passes goes on to reenter.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckconf._torch.autograd import (
    backward_reaches_all_leaves,
    gradient_hooks_of,
    graph_is_retained,
    next_node_number,
    node_number,
)
from ckconf._torch.modules import inside_ddp_forward
from ckconf._torch.ops import tree_leaves, tree_with_leaves
from ckconf._torch.tensors import base_of
from ckconf.runtime.fingerprint import Fingerprint, fingerprint
from ckconf.runtime.full import Forward, Frame, refusing_failures
from ckconf.runtime.holding import Keeper
from ckconf.runtime.region import Region, ReplayOf
from ckconf.runtime.snapshot import Snapshot

_USE_FULL = "Use `mode: full`"
_SIDE_OUTPUT = "a tensor that needs a gradient leaves it other than by its return value"
_WRITES_INPUT = "an input or a parameter is changed in place"
_SPECIAL_BACKWARD = "it is differentiated by `autograd.grad`, with `inputs=` or with `create_graph=True`"


class _Survivors(TorchFunctionMode):
    """Finds the tensors that a call made and that outlive it."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Tensor]] | None = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._made is not None:
            for item in result if isinstance(result, tuple | list) else (result,):
                if isinstance(item, Tensor) and not any(item is argument for argument in args):
                    self._made.append(weakref.ref(item))
        return result

    def besides(self, accounted: list[Any]) -> list[Tensor]:
        made, self._made = self._made or [], None
        tensors = [item for item in accounted if isinstance(item, Tensor)]
        known = {id(item) for tensor in tensors for item in (tensor, base_of(tensor))}
        alive = {id(t): t for reference in made if (t := reference()) is not None and id(t) not in known}
        return [t for t in alive.values() if t.is_floating_point() and not isinstance(t, torch.nn.Parameter)]


@dataclass
class _Trial:
    """What a call looked like with gradients on."""

    frame: weakref.ref[Frame]
    differentiable: list[bool]  # for each leaf of the output
    survivors: int
    passed: bool = False


def call_reentrant(frame: Frame, keeper: Keeper, args: Any, kwargs: Any) -> Any:
    region, snapshot = frame.region, frame.snapshot
    if not region.may_reenter or keeper.rehearsing:
        return frame.first_run(keeper, args, kwargs)
    if (obstacle := _obstacle(snapshot, keeper)) is not None:
        region.notify(f"runs as `full`, not `reentrant`, because {obstacle}")
        return frame.first_run(keeper, args, kwargs)

    flags = [value for value in (*args, *kwargs.values()) if value is None or isinstance(value, bool)]
    kind = (snapshot.situation, *(guard.needs_grad for guard in snapshot.inputs), *kwargs, *flags)
    trial: _Trial | None = region.trials.get(kind)
    if trial is not None and trial.passed:
        return _Reentry(region, frame.forward, snapshot, trial).first_run(keeper, args, kwargs)
    if trial is not None and trial.frame() is not None:
        _give_way(region, "it runs more than once before a backward")
        return frame.first_run(keeper, args, kwargs)
    output, region.trials[kind] = _run_on_trial(frame, keeper, args, kwargs)
    return output


def _obstacle(snapshot: Snapshot, keeper: Keeper) -> str | None:
    if not any(guard.needs_grad for guard in snapshot.inputs):
        return "no input needs a gradient"
    if _writes_input(snapshot):
        return _WRITES_INPUT
    if keeper.counts or keeper.records:
        return "it is inside another region"
    if inside_ddp_forward():
        return "DistributedDataParallel would need `static_graph=True` for shared or unused parameters"
    if any(guard.itself is not None and gradient_hooks_of(guard.itself) for guard in snapshot.state):
        return "a parameter has a gradient hook, which could fire more than once"
    if any(guard.needs_grad and guard.itself is None for guard in snapshot.state):
        return "it holds a tensor that is part of an outer graph"
    return None


def _writes_input(snapshot: Snapshot) -> bool:
    """The second run would work on a copy, and the gradient would stop there."""
    parameters = [guard for guard in snapshot.state if guard.needs_grad]
    return any(guard.was_written for guard in snapshot.inputs + parameters)


def _give_way(region: Region, reason: str) -> None:
    if region.may_reenter:
        region.may_reenter = False
        region.notify(f"runs as `full`, not `reentrant`, because {reason}")


def _run_on_trial(frame: Frame, keeper: Keeper, args: Any, kwargs: Any) -> tuple[Any, _Trial]:
    region, inputs, first_node = frame.region, frame.snapshot.input_tensors, next_node_number()
    boundary = {tensor.grad_fn for tensor in inputs}
    hooks = _hook_count(inputs)
    with _Survivors() as watch:
        output = frame.first_run(keeper, args, kwargs)
    leaves = tree_leaves(output)
    survivors = watch.besides(leaves + inputs)
    differentiable = [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]
    trial = _Trial(weakref.ref(frame), differentiable, len(survivors))

    if _writes_input(frame.snapshot):
        _give_way(region, _WRITES_INPUT)
    elif _hook_count(inputs) > hooks:
        _give_way(region, "its forward puts a gradient hook on an input")
    elif any(tensor.grad_fn is not None for tensor in survivors):
        _give_way(region, _SIDE_OUTPUT)
    elif _reads_outer_graph([leaf for leaf in leaves if isinstance(leaf, Tensor)], boundary, first_node):
        _give_way(region, "it reads a tensor that needs a gradient and is not among its arguments")

    def judge() -> None:
        if torch.is_grad_enabled() or not backward_reaches_all_leaves():
            _give_way(region, _SPECIAL_BACKWARD)
        trial.passed = True

    frame.on_replay = judge
    return output, trial


def _hook_count(tensors: list[Tensor]) -> int:
    return sum(len(hooks) for tensor in tensors for hooks in gradient_hooks_of(tensor))


def _state_of(module: nn.Module) -> list[Any]:
    """What a forward may have left behind, in a form that `_is_same_state` compares."""
    values = [
        value for each in module.modules() for value in (*each.buffers(recurse=False), *vars(each).values())
    ]
    return [
        fingerprint(value) if isinstance(value, Tensor) else value
        for value in values
        if isinstance(value, Tensor | int | float)
    ]


def _is_same_state(first: list[Any], second: list[Any]) -> bool:
    def is_same(one: Any, other: Any) -> bool:
        if isinstance(one, Fingerprint) and isinstance(other, Fingerprint):
            return one.is_near(other)
        return type(one) is type(other) and (not isinstance(one, int) or one == other)

    return len(first) == len(second) and all(map(is_same, first, second))


def _reads_outer_graph(outputs: list[Tensor], boundary: set[Any], first_node: int) -> bool:
    seen = {*boundary, None}
    pending = [tensor.grad_fn for tensor in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if node_number(node) < first_node:
                return True
            pending += [parent for parent, _ in node.next_functions]
    return False


@contextmanager
def _autocast_cache_off() -> Iterator[None]:
    """A weight cast with gradients off must not be found later by code that needs its gradient."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


class _Reentry:
    def __init__(self, region: Region, forward: Forward, snapshot: Snapshot, trial: _Trial) -> None:
        self._region = region
        self._forward = forward
        self._snapshot = snapshot
        self._trial = trial
        self._first_outputs: list[Fingerprint | None] = []
        self._first_state: list[Any] = []

    def first_run(self, keeper: Keeper, args: Any, kwargs: Any) -> Any:
        snapshot, inputs = self._snapshot, self._snapshot.input_tensors
        with torch.no_grad(), _autocast_cache_off(), _Survivors() as watch:
            output = self._forward(*args, **kwargs)
        leaves = tree_leaves(output)
        survivors = len(watch.besides(leaves + inputs))
        snapshot.hold_inputs(keeper)
        snapshot.settle()
        if _writes_input(snapshot):
            raise self._refusal(_WRITES_INPUT)
        if survivors > self._trial.survivors or len(leaves) != len(self._trial.differentiable):
            raise self._refusal("it now hands out tensors that it did not in its first step")

        places = self._differentiable_places()
        if snapshot.probation is not None:
            self._first_outputs = [fingerprint(leaves[place]) for place in places]
            self._first_state = _state_of(self._region.module)
        attached = ReentrantCheckpoint.apply(self, [leaves[place] for place in places], *inputs)
        for place, tensor in zip(places, attached, strict=True):
            leaves[place] = tensor
        return tree_with_leaves(output, iter(leaves))

    def backward(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        if torch.is_grad_enabled() or not backward_reaches_all_leaves():
            raise self._refusal(_SPECIAL_BACKWARD)
        with (
            ReplayOf(self._region),
            self._snapshot.restored() as ((args, kwargs), inputs),
            refusing_failures(self._region),
            torch.enable_grad(),
        ):
            leaves = tree_leaves(self._forward(*args, **kwargs))
            if self._snapshot.probation and not _is_same_state(
                self._first_state, _state_of(self._region.module)
            ):
                raise self._refusal(
                    "it leaves its modules in another state with gradients on than with them off"
                )
        outputs = [leaves[place] for place in self._differentiable_places()]
        if self._snapshot.probation is not None:
            self._check(outputs)
        pairs = [(o, g) for o, g in zip(outputs, gradients, strict=True) if g is not None and o.requires_grad]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        return [tensor.grad if tensor.requires_grad else None for tensor in inputs]

    def _check(self, outputs: list[Tensor]) -> None:
        for first, output in zip(self._first_outputs, outputs, strict=True):
            # Some kernels round differently with gradients off.
            if (
                first is not None
                and (second := fingerprint(output)) is not None
                and not first.is_near(second)
            ):
                raise self._refusal("it gives another result with gradients on than with them off")
        assert self._snapshot.probation is not None
        self._snapshot.probation.passed += 1

    def _differentiable_places(self) -> list[int]:
        return [place for place, differentiable in enumerate(self._trial.differentiable) if differentiable]

    def _refusal(self, cause: str) -> Exception:
        self._region.may_reenter = False
        return self._region.refusal(f"{cause}, which `reentrant` cannot follow", _USE_FULL)


class ReentrantCheckpoint(torch.autograd.Function):
    """As torch's `CheckpointFunction`, but an unused output leaves gradients `None` rather than zero."""

    @staticmethod
    def forward(ctx: Any, reentry: _Reentry, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reentry = reentry
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        reentry = ctx.reentry
        if reentry is None:
            raise RuntimeError("Trying to backward through the graph a second time without retain_graph=True")
        if not graph_is_retained():
            ctx.reentry = None
        return None, None, *reentry.backward(gradients)
