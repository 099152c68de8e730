"""`mode: reentrant`: run forward with gradients off, and again inside a nested backward.

That loses any gradient which leaves a call other than by its return value, and says nothing. So a
region's first step runs as `full`, on trial, and only a region that passes goes on to reenter. Each later
call is tested for what the trial ruled out, and one that fails is undone and run as `full`.
"""

import gc
import re
import traceback
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ckconf._torch.autograd import (
    backward_reaches_all_leaves,
    function_class_of,
    gradient_hooks_of,
    graph_is_retained,
    hooks_of_node,
    next_node_number,
    node_number,
)
from ckconf._torch.compiler import never_traced
from ckconf._torch.failures import is_out_of_memory
from ckconf._torch.modules import hooks_its_last_op, inside_ddp_forward
from ckconf._torch.ops import tree_leaves, tree_with_leaves
from ckconf._torch.tensors import base_of, is_fake
from ckconf.errors import CkconfError
from ckconf.runtime.call import Call, Forward
from ckconf.runtime.gradient_order import order_matters
from ckconf.runtime.modes.full import HIDDEN_STATE, Frame, Full, refusing_failures
from ckconf.runtime.region import Region
from ckconf.runtime.replay import noise
from ckconf.runtime.replay.code import is_own_module
from ckconf.runtime.replay.fingerprint import Fingerprint, differing, fingerprint
from ckconf.runtime.replay.sample import Sample, sample
from ckconf.runtime.replay.sample_check import SampleCheck
from ckconf.runtime.replay.snapshot import Purpose, Snapshot
from ckconf.runtime.replay.transcript import Transcript
from ckconf.runtime.replay.weights import hook_keys, remove_new_hooks
from ckconf.runtime.tensors import is_strided, storage_of, tensors_in
from ckconf.runtime.undo import Undo

_SIDE_OUTPUT = "it hands out tensors other than by its return value"
_OUTER_GRAPH = "it reads a tensor that needs a gradient and is not among its arguments"
_CHAINED = "one output is computed from another, whose hooks would see only a part of its gradient"
_ALIASES = "an output shares memory with another tensor that goes in or out"
_HOOKS = "its forward puts a gradient hook on an input or an output"
_WRITES_INPUT = "an input or a parameter is changed in place"
_SPECIAL_BACKWARD = "it is differentiated by `autograd.grad`, with `inputs=` or with `create_graph=True`"
_IN_PLACE = re.compile(r"(?!requires_grad).*[^_]_|__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or))__")


_UNDONE = object()


class _TensorTracker(Transcript):
    """Follows a first run: the functions that it calls, and the tensors that it makes, reads and writes."""

    def __init__(self, snapshot: Snapshot, harmless_writes: set[Hashable] | None = None) -> None:
        super().__init__(_labels_of(snapshot))
        self.cache_misses = snapshot.objects.cache_misses()
        self._is_trial, self._leaves_history = harmless_writes is None, False
        self.harmless_writes = (
            harmless_writes or set()
        )  # the state to which the trial's writes gave no history
        pairs = zip(snapshot.state, snapshot.state_tensors, strict=True)
        self._state = {storage_of(t): g.path for g, t in pairs if not g.needs_grad and _can_have_gradient(t)}
        self.reads_outer_graph = self.reads_outer_leaf = False
        self.inputs = snapshot.input_tensors
        self.given = self.inputs + [guard.itself for guard in snapshot.state if guard.itself is not None]
        self.hooks = hook_keys(self.given)
        self._input_hooks = hook_keys(self.inputs)
        self._snapshot = snapshot
        self._given = set(map(id, self.given))
        self._made: dict[int, weakref.ref[Tensor]] = {}
        self._read: set[int] = set()  # those that another tensor was computed from, with gradients off

    @never_traced
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or func == Tensor.grad.__get__:  # type: ignore[union-attr]
            return func(*args, **(kwargs or {}))
        name, kwargs, has_graph = getattr(func, "__name__", ""), kwargs or {}, torch.is_grad_enabled()
        writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace") or "out" in kwargs
        if writes and not has_graph:
            self._copy_inputs_under(kwargs.get("out", args[:1]))
        result = func(*args, **kwargs)
        for tensor in tensors_in(kwargs.get("out", args[:1])) if writes else ():
            self._note_write(tensor)
        self.note(func, args, kwargs, result)
        operands, results = list(tensors_in((args, kwargs))), set(map(id, tensors_in(result)))
        for tensor in tensors_in(result):
            if not any(tensor is operand for operand in operands):
                self._made[id(tensor)] = weakref.ref(tensor)
                self._read.discard(id(tensor))
        for tensor in () if has_graph else operands:
            if id(tensor) not in self._made and id(tensor) not in self._given and tensor.requires_grad:
                self.reads_outer_graph |= tensor.grad_fn is not None
                self.reads_outer_leaf = True
            if (results or result is None) and id(tensor) not in results:
                self._read.add(id(tensor))
        return result

    def _note_write(self, tensor: Tensor) -> None:
        """With gradients off, only the trial can tell a running mean from a loss that is added to."""
        if (storage := storage_of(tensor)) is None or (path := self._state.get(storage)) is None:
            return
        if self._is_trial and not tensor.requires_grad:
            self.harmless_writes.add(path)
        self._leaves_history |= tensor.requires_grad or path not in self.harmless_writes

    def _copy_inputs_under(self, written: Any) -> None:
        storages = set(map(storage_of, tensors_in(written))) - {None}
        for guard, tensor in zip(self._snapshot.inputs, self.inputs, strict=True):
            if storage_of(tensor) in storages:
                guard.copy_now()

    def obstacle(self, output: Any) -> str | None:
        """What the run did that `reentrant` cannot follow."""
        leaves = tree_leaves(output)
        outputs = list(_own_outputs(leaves, self.given).values())
        if _writes_input(self._snapshot):
            return _WRITES_INPUT
        if hook_keys(self.inputs + outputs) - self._input_hooks:
            return _HOOKS
        if self._leaves_history or self.survivors(leaves):
            return _SIDE_OUTPUT
        if self.reads_outer_graph:
            return _OUTER_GRAPH
        if _share_memory(outputs, self.given):
            return _ALIASES
        return _CHAINED if len(outputs) > 1 and not self._read.isdisjoint(map(id, outputs)) else None

    def new_parameter_in(self, module: nn.Module) -> str | None:
        """A replay would make another, which would take the gradient."""
        is_new = self.reads_outer_leaf and any(id(each) not in self._given for each in module.parameters())
        return "its forward makes a parameter" if is_new else None

    def ready_for_history(self, output: Any) -> tuple[Any, list[weakref.ref[Tensor]]]:
        """The output with an alias for each tensor that cannot be given a history itself, such as a view.

        Also gives those that were made here, and their bases. Whoever else holds one would get no gradient.
        """
        leaves = tree_leaves(output)
        aliases: dict[int, Tensor] = {}
        replaced: list[weakref.ref[Tensor]] = []
        for tensor in _own_outputs(leaves, self.given).values():
            made = [each for each in (tensor, base_of(tensor)) if each is not None and self._has_made(each)]
            if not self._has_made(tensor) or base_of(tensor) is not None:
                replaced += map(weakref.ref, made)
                aliases[id(tensor)] = alias = tensor.detach()
                vars(alias).update(vars(tensor))
        if aliases:
            output = tree_with_leaves(output, (aliases.get(id(leaf), leaf) for leaf in leaves))
        return output, replaced

    def _has_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._made[id(tensor)]() is tensor

    def survivors(self, outputs: list[Any]) -> list[Tensor]:
        """The floating-point tensors that the run made and that outlive it, besides `outputs`."""
        tensors = [item for item in outputs + self.inputs if isinstance(item, Tensor)]
        known = {id(item) for tensor in tensors for item in (tensor, base_of(tensor))}
        alive = [t for made in self._made.values() if (t := made()) is not None and id(t) not in known]
        # Torch keeps the middle one of a view of a view alive, if it is of a subclass.
        alive = [t for t in alive if not (is_fake(t) and id(base_of(t)) in known)]
        return [t for t in alive if _can_have_gradient(t) and t.numel() and not isinstance(t, nn.Parameter)]


def _labels_of(snapshot: Snapshot) -> dict[int, Hashable]:
    """For a transcript: the weights, which a replay is given themselves."""
    return {
        id(g.itself): g.path for g in snapshot.state if type(g.itself) is nn.Parameter and not g.was_written
    }


def _can_have_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _own_outputs(leaves: list[Any], given: list[Tensor]) -> dict[int, Tensor]:
    """By its first place, each output that could have a gradient and is not one of the `given` tensors."""
    seen = {id(tensor) for tensor in given}
    outputs = {}
    for place, leaf in enumerate(leaves):
        if _can_have_gradient(leaf) and id(leaf) not in seen:
            seen.add(id(leaf))
            outputs[place] = leaf
    return outputs


def _share_memory(outputs: list[Tensor], given: list[Tensor]) -> bool:
    """A write to one would change the other, and autograd would not know."""
    storages = [tensor.untyped_storage() for tensor in outputs if is_strided(tensor)]
    foreign = {tensor.untyped_storage() for tensor in given if is_strided(tensor)}
    return len(set(storages) - foreign) < len(storages)


@dataclass
class _TrialCall:
    """A call that ran as `full`. It has `passed` once its backward has come."""

    frame: weakref.ref[Frame]
    harmless_writes: set[Hashable]
    passed: bool = False


class Reentrant(Full):
    rounds = "gradients"
    follows_functions = True
    lost_when_compiled = "`reentrant` (it runs as `full`)"

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.may_reenter = True
        self.runs_alike = False  # with gradients off and on, as a call has shown
        self._trials: dict[Hashable, _TrialCall] = {}  # by situation

    def snapshot(self, call: Call) -> Snapshot:
        if self.region.habits.communicates:
            self.give_way("it communicates with other ranks, and one rank's checks may repeat a call")
        if call.residency is not None and call.residency.swaps:
            self.give_way("its weights are swapped in for each use")
        return Snapshot(self.region, call, Purpose.ROLL_BACK if self.may_reenter else Purpose.REPLAY)

    def first_run(self, call: Call, snapshot: Snapshot) -> Any:
        if not self.may_reenter or call.keeper.in_replay:
            return super().first_run(call, snapshot)
        if (obstacle := _obstacle(snapshot, call)) is not None:
            self.region.notify(f"runs as `full`, not `reentrant`, because {obstacle}")
            return super().first_run(call, snapshot)

        trial = self._trials.get(snapshot.situation)
        if trial is not None and trial.passed:
            output = _Reentry(self, call.forward, snapshot).first_run(call, trial.harmless_writes)
            if output is not _UNDONE:
                return output
            snapshot = self.snapshot(call)
            assert snapshot.check is not None
            snapshot.check.is_on = True  # the run that was undone may have changed hidden state
        elif trial is not None and trial.frame() is not None:
            self.give_way("it runs more than once before a backward")
        else:
            return self._run_on_trial(call, snapshot)
        return super().first_run(call, snapshot)

    def give_way(self, reason: str) -> None:
        if self.may_reenter:
            self.may_reenter = False
            self.region.notify(f"runs as `full`, not `reentrant`, because {reason}")

    def _run_on_trial(self, call: Call, snapshot: Snapshot) -> Any:
        frame, first_node = Frame(self, call.forward, snapshot), next_node_number()
        boundary = {tensor.grad_fn for tensor in snapshot.input_tensors}
        with _TensorTracker(snapshot) as tracker:
            output = frame.first_run(call)
        outputs = list(_own_outputs(tree_leaves(output), tracker.given).values())
        if reason := tracker.obstacle(output) or _obstacle_in_graph(outputs, boundary, first_node):
            self.give_way(reason)
        trial = self._trials[snapshot.situation] = _TrialCall(weakref.ref(frame), tracker.harmless_writes)

        def judge() -> None:
            if torch.is_grad_enabled() or not backward_reaches_all_leaves():
                self.give_way(_SPECIAL_BACKWARD)
            trial.passed = True

        frame.on_replay = judge
        return output


def _obstacle(snapshot: Snapshot, call: Call) -> str | None:
    if not any(guard.needs_grad for guard in snapshot.inputs):
        return "no input needs a gradient"
    if _writes_input(snapshot):
        return _WRITES_INPUT
    if snapshot.objects.minds_gradients:
        return "its code asks whether gradients are on, or has a custom backward"
    if call.keeper.counts or call.keeper.records:
        return "it is inside another region"
    if hooks_its_last_op(call.module):
        return "`register_backward_hook` has put a hook on its last op"
    if inside_ddp_forward():
        return "DistributedDataParallel would need `static_graph=True` for shared or unused parameters"
    if any(guard.itself is not None and gradient_hooks_of(guard.itself) for guard in snapshot.state):
        return "a parameter has a gradient hook, which could fire more than once"
    if any(guard.itself is not None and order_matters(guard.itself) for guard in snapshot.state):
        return "a hook may reduce gradients as they arrive, and another rank may have to run it as `full`"
    if any(guard.needs_grad and guard.itself is None for guard in snapshot.state):
        return "it holds a tensor that is part of an outer graph"
    return None


def _obstacle_in_failure(error: Exception, tracker: _TensorTracker) -> str | None:
    if isinstance(error, RuntimeError) and re.search("requires?[ _]grad", str(error)):
        return f"its forward fails with gradients off ({error})"  # as in `register_hook` or `backward`
    if isinstance(error, CkconfError) or is_out_of_memory(error):
        return None
    traceback.clear_frames(error.__traceback__)  # a hook may take an activation, and then stop the forward
    return _SIDE_OUTPUT if tracker.survivors([]) else None


def _writes_input(snapshot: Snapshot) -> bool:
    """The second run would work on a copy, and the gradient would stop there."""
    parameters = [guard for guard in snapshot.state if guard.needs_grad]
    return any(guard.was_written for guard in snapshot.inputs + parameters)


@dataclass
class _Outcome:
    """What a run returned and left in its modules."""

    outputs: list[Fingerprint | None]
    state: list[Fingerprint | None]
    numbers: list[int]

    @staticmethod
    def of(outputs: Iterable[Tensor], module: nn.Module) -> "_Outcome":
        state = [v for each in module.modules() for v in (*each.buffers(recurse=False), *vars(each).values())]
        return _Outcome(
            [fingerprint(tensor, magnitudes=True) for tensor in outputs],
            [fingerprint(value, magnitudes=True) for value in state if isinstance(value, Tensor)],
            [value for value in state if isinstance(value, int)],
        )

    def difference(
        self, replays: list["_Outcome"], autocast: torch.dtype | None, module: nn.Module
    ) -> str | None:
        """How the latest of `replays` differs from this run, beyond rounding and the replays' own noise."""
        other_state = "it leaves its modules in another state with gradients on than with them off"
        if self.numbers != replays[-1].numbers or len(self.state) != len(replays[-1].state):
            return other_state
        tensors = list(zip(*(run.outputs + run.state for run in (self, *replays)), strict=False))
        changed = differing([(runs[0], runs[-1]) for runs in tensors])
        rounding = max(noise.rounding_of(self.outputs), torch.finfo(autocast).eps if autocast else 0)
        if not all(each.is_cpu for each in self.outputs if each):
            rounding = max(rounding, noise.between_algorithms(module, rounding))
        gaps = noise.distances([(tensors[place][0], tensors[place][-1]) for place in changed])
        spreads = noise.distances([(tensors[place][1], tensors[place][-1]) for place in changed])
        for place, gap, spread in zip(changed, gaps, spreads, strict=True):
            if gap > noise.between_kernels(rounding) + noise.allowance(spread, rounding):
                is_output = place < len(self.outputs)
                return (
                    "it gives another result with gradients on than with them off"
                    if is_output
                    else other_state
                )
        return None


def _obstacle_in_graph(outputs: list[Tensor], boundary: set[Any], first_node: int) -> str | None:
    ends = {(tensor.grad_fn, tensor.output_nr) for tensor in outputs if tensor.grad_fn is not None}
    seen, pending = {*boundary, None}, [node for node, _ in ends]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node_number(node) < first_node:
                return _OUTER_GRAPH
            if not ends.isdisjoint(node.next_functions):
                return _CHAINED
            if isinstance(node, torch.autograd.function.BackwardCFunction) and is_own_module(
                function_class_of(node).__module__
            ):
                return "it has a custom backward, and no check could compare what forward leaves for that"
            pending += [parent for parent, _ in node.next_functions if parent is not None]
    if not all(tensor.requires_grad for tensor in outputs):
        return "an output needs no gradient, and it could not tell when one is needed"
    return None


class _Reentry:
    """One call that runs with gradients off, and again in its backward."""

    def __init__(self, mode: Reentrant, forward: Forward, snapshot: Snapshot) -> None:
        assert snapshot.check is not None
        self._mode, self._region = mode, mode.region
        self._forward = forward
        self._snapshot = snapshot
        self._check = snapshot.check
        self._places: list[int] = []  # of the outputs that were given a gradient, among the leaves
        self._first: _Outcome | None = None  # of a checked call
        self._autocast: torch.dtype | None = None
        self._weights = [g.itself for g in snapshot.state if g.itself is not None and g.needs_grad]
        self._reads_outer_leaf = False
        self._samples: list[Sample] = []
        self._transcript: list[Hashable] = []

    def first_run(self, call: Call, harmless_writes: set[Hashable]) -> Any:
        """The call's output, or `_UNDONE` if it has to run again as `full`."""
        snapshot, inputs = self._snapshot, self._snapshot.input_tensors
        tracker = _TensorTracker(snapshot, harmless_writes)
        try:
            with torch.no_grad(), Undo() as undo, tracker:
                # A weight cast with gradients off must not be found later by code that needs its gradient.
                undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
                output = snapshot.run_first(call)
            snapshot.notice_writes()
            if (cause := tracker.obstacle(output) or tracker.new_parameter_in(call.module)) is None:
                output, replaced = tracker.ready_for_history(output)
                if snapshot.has_values and any(each() is not None for each in replaced):
                    cause = _SIDE_OUTPUT
        except Exception as error:
            if (cause := _obstacle_in_failure(error, tracker)) is None:
                raise
        if cause is not None:
            output = None
            self._undo(tracker, cause)
            return _UNDONE
        snapshot.hold_inputs(call.keeper)
        snapshot.finish()

        leaves = tree_leaves(output)
        outputs = _own_outputs(leaves, tracker.given)
        self._reads_outer_leaf = tracker.reads_outer_leaf
        self._places = list(outputs)
        self._transcript = tracker.entries
        self._check.end_first_run(len(tracker.entries))
        if torch.is_autocast_enabled(device := inputs[0].device.type):
            self._autocast = torch.get_autocast_dtype(device)
        if self._check.is_on and snapshot.has_values:
            self._first = _Outcome.of(outputs.values(), self._region.module)
        elif snapshot.has_values:
            self._samples = [sample(tensor, as_values=True) for tensor in outputs.values()]
        # With an edge to each weight, a backward that asks for the weights alone still comes here.
        ReentrantCheckpoint.apply(self, list(outputs.values()), *inputs, *self._weights)
        return output

    def _undo(self, tracker: _TensorTracker, cause: str) -> None:
        remove_new_hooks(tracker.given, tracker.hooks)
        if not self._snapshot.roll_back():
            raise self._refusal(cause)
        self._snapshot.objects.clear_caches_filled_since(tracker.cache_misses)
        # What the run handed to a global or a closure would be found there beside the next run's.
        if tracker.survivors([]) and (gc.collect(), tracker.survivors([]))[1]:
            raise self._refusal(_SIDE_OUTPUT)
        self._mode.give_way(cause)

    def backward(self, gradients: tuple[Tensor | None, ...], nodes: list[Any]) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the weights. `nodes` are the next in the graph."""
        weights = self._weights
        # The nested backward accumulates the weights' gradients, unless that would fire a hook twice or
        # the outer one wants only some.
        accumulates = backward_reaches_all_leaves() and not (
            hook_keys(weights) or any(map(hooks_of_node, filter(None, nodes[len(nodes) - len(weights) :])))
        )
        if torch.is_grad_enabled():
            raise self._refusal(_SPECIAL_BACKWARD)
        if self._reads_outer_leaf and not accumulates:
            raise self._refusal(_OUTER_GRAPH)
        outputs, inputs = self._snapshot.cpu_draws.attempt(self._checked_replay)
        if hook_keys(inputs + outputs):  # put there only with gradients on, so the first run did not show it
            raise self._refusal(_HOOKS)
        self._check.note_backward()
        pairs = [(o, g) for o, g in zip(outputs, gradients, strict=True) if g is not None and o.requires_grad]
        roots, seeds = [output for output, _ in pairs], [gradient for _, gradient in pairs]
        if pairs and not accumulates:
            return _gradients_without_hooks(roots, seeds, inputs + weights)
        if pairs:
            torch.autograd.backward(roots, seeds)
        return [tensor.grad if tensor.requires_grad else None for tensor in inputs] + [None] * len(weights)

    def _checked_replay(self) -> tuple[list[Tensor], list[Tensor]]:
        replays: list[_Outcome] = []
        transcript = Transcript(_labels_of(self._snapshot))
        outputs, inputs = self._snapshot.run_again(partial(self._run, replays, transcript))
        while self._first is not None and (
            cause := self._first.difference(replays, self._autocast, self._region.module)
        ):
            if all(tensor.is_cpu for tensor in outputs) or len(replays) == noise.MOST_REPLAYS:
                raise self._refusal(cause)
            del outputs, inputs
            outputs, inputs = self._snapshot.run_again(partial(self._run, replays, Transcript({})))
        self._region.habits.is_noisy |= len(replays) > 1
        rounding = noise.rounding_of_dtypes(
            [self._autocast or torch.float32, *(each.dtype for each in outputs)]
        )
        refusal = partial(_other_result, self._region)
        samples = SampleCheck(self._region, refusal, noise.between_kernels(rounding))
        if not all(map(samples.matches, range(len(outputs)), self._samples, outputs)):
            raise _other_result(self._region)
        # A scale that a zero weight hides from the result still changes that weight's gradient.
        if transcript.is_whole and transcript.entries != self._transcript:
            if self._mode.runs_alike:
                raise _other_result(self._region)
            self._mode.give_way("it calls other functions with gradients on than with them off")
        self._mode.runs_alike |= transcript.is_whole and self._mode.may_reenter
        return outputs, inputs

    def _run(self, outcomes: list[_Outcome], transcript: Transcript, args: Any, kwargs: Any) -> list[Tensor]:
        """The second run's outputs. A fully checked call adds to `outcomes`."""
        with refusing_failures(self._region):
            with transcript:
                leaves = tree_leaves(self._forward(*args, **kwargs))
            outputs = [leaves[place] for place in self._places]
        if self._first is not None:
            outcomes.append(_Outcome.of(outputs, self._region.module))
        return outputs

    def _refusal(self, cause: str) -> Exception:
        self._mode.may_reenter = False
        return self._region.refusal(f"{cause}, which `reentrant` cannot follow", "Use `mode: full`")


def _other_result(region: Region, place: int = 0) -> Exception:
    return region.refusal("it computed another result when it was run again, with gradients on", HIDDEN_STATE)


def _gradients_without_hooks(
    outputs: list[Tensor], gradients: list[Tensor], leaves: list[Tensor]
) -> list[Tensor | None]:
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    with Undo() as undo:
        for hooks in (hooks for leaf in wanted for hooks in gradient_hooks_of(leaf)):
            undo.callback(hooks.update, hooks.copy())
            hooks.clear()
        found = iter(torch.autograd.grad(outputs, wanted, gradients, allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


class ReentrantCheckpoint(torch.autograd.Function):
    """As torch's `CheckpointFunction`, but an unused output leaves gradients `None` rather than zero."""

    @staticmethod
    def forward(ctx: Any, reentry: _Reentry, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reentry = reentry
        return tuple(outputs)  # themselves, so that whoever else has kept one has its history too

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        reentry = ctx.reentry
        if reentry is None:
            raise RuntimeError("Trying to backward through the graph a second time without retain_graph=True")
        if not graph_is_retained():
            ctx.reentry = None
        return None, None, *reentry.backward(gradients, [node for node, _ in ctx.next_functions])
