"""One run of a call on blanks: what it computes, and whether it does anything else."""

import gc
import inspect
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckconf._torch.autograd import (
    function_class_of,
    hooks_of_node,
    node_number,
    output_layouts_of,
    saved_tensor_hooks,
)
from ckconf._torch.ops import without_function_modes
from ckconf._torch.settings import remove_function_modes
from ckconf._torch.tensors import version_of
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.devices.triton import Launch, launches_offered_to
from ckconf.runtime.modes.tiling.blanks import Blank, OnBlanks
from ckconf.runtime.modes.tiling.call import MixesRows, RowCall, TileTranscript, Untileable, transcript_for
from ckconf.runtime.modes.tiling.dropout import Dropout, GivenMasks
from ckconf.runtime.modes.tiling.flow import Flow
from ckconf.runtime.modes.tiling.gradients import needs_loss_scale
from ckconf.runtime.modes.tiling.opaque import KernelTrial
from ckconf.runtime.modes.tiling.row_tracker import RowMatmul, RowTracker
from ckconf.runtime.modes.tiling.rows import counted, row_count
from ckconf.runtime.replay.code import is_own_module
from ckconf.runtime.replay.randomness import SharedDraws
from ckconf.runtime.saved.holding import Packer
from ckconf.runtime.tensors import alias, is_gapless, is_strided, memory_of, storage_of, tensors_in
from ckconf.runtime.undo import Undo

_ATTEMPTS = 4  # to find a moment in which no other thread draws random numbers
_BACKWARDS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_WATCHERS = (Tensor.retain_grad, Tensor.register_post_accumulate_grad_hook)
_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class KeepsTensors(Untileable):
    """Something that no snapshot reaches has kept a blank, so the module must not be traced again."""


@dataclass
class RowFunction:
    """What a call does to its rows. Tensors are numbered by the inputs, and then by the weights."""

    width: int
    dtype: torch.dtype
    device: torch.device  # not the input's, where a hook of accelerate moves that to the weights
    trained: tuple[int, ...]  # the numbers of the tensors that get a gradient
    read: frozenset[int]  # the places of the weights that it reads
    arrivals: tuple[int, ...] = ()  # `trained`, in the order in which autograd would deliver the gradients
    strides: tuple[int, ...] | None = None  # of the result, unless that is contiguous
    saves_input: bool = False  # so autograd itself would refuse a write to that
    has_custom_backward: bool = False  # with gradients of its own making
    has_users_backward: bool = False  # such a one, in the program's own code
    needs_loss_scale: bool = False  # a gradient passes through float16 on its way
    dropouts: tuple[Dropout, ...] = ()
    unread: Mapping[int, RowMatmul] = field(
        default_factory=dict
    )  # matmuls whose results backward never reads
    transcript: list[Hashable] | None = None
    ops: tuple[Hashable, ...] = ()
    steps: tuple[Hashable, ...] = ()
    kernels: tuple[tuple[int, ...], ...] = ()  # the integers that each opaque kernel is given
    assignments: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)  # flags that it sets


class _Watching(TorchFunctionMode):
    """Stops a forward before it does to autograd, or to a weight, what no dispatch mode would see."""

    def __init__(self, weights: Sequence[Tensor] = (), flow: Flow | None = None) -> None:
        super().__init__()
        self._flow = flow
        self.asked_for_nodes = False
        self.strangers: list[int] = []  # the memory of tensors that come from elsewhere, as from a cache
        self._known = weakref.WeakSet(each for each in map(storage_of, weights) if each is not None)
        self._cast: tuple[Any, Any] = None, None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is Tensor.register_hook and not _is_torchs(args[-1])) or function in _WATCHERS:
            raise Untileable("it watches a gradient, and would be given each tile's")
        if function == Tensor.grad.__get__:  # type: ignore[union-attr]
            raise Untileable("its forward reads a gradient")
        if (hooks := saved_tensor_hooks()) and not isinstance(
            getattr(hooks[0], "__self__", 0), _Trace | Packer
        ):
            raise Untileable("it has saved-tensor hooks of its own, as torch's checkpoint does")
        if function in _EXPORTS and not isinstance(args[0], Blank):
            raise Untileable("it hands a tensor's memory to NumPy or the like, where no write would be seen")
        if function is Tensor.requires_grad_ and not isinstance(args[0], Blank):
            raise Untileable("its forward freezes or thaws a tensor")
        if function in _BACKWARDS:
            raise Untileable("its forward has a backward of its own")
        if getattr(function, "__name__", "") == "__set__" and not self._is_cast(*args):
            raise Untileable(f"it assigns to a tensor's `{function.__self__.__name__}`")
        self.asked_for_nodes |= function == Tensor.grad_fn.__get__  # type: ignore[union-attr]
        result = function(*args, **(kwargs or {}))
        if self._flow is not None:
            self._flow.note(getattr(function, "__name__", ""), (args, kwargs), result)
        self.strangers += [id(each) for each in _real_storages((args, kwargs)) if each not in self._known]
        self._known.update(_real_storages(result))
        if function is Tensor.to and not isinstance(result, Blank):
            self._cast = storage_of(args[0]), result
        return result

    def _is_cast(self, tensor: Tensor, value: Any) -> bool:
        """As bitsandbytes gives a frozen bias the input's dtype, which the first tile would do too."""
        return value is self._cast[1] and storage_of(tensor) is self._cast[0] and not tensor.requires_grad


def _is_torchs(hook: Any) -> bool:
    """As a module tracker's gradient hooks are."""
    if (owner := getattr(hook, "__module__", None) or "") == "torch.autograd.graph":  # a multi-grad hook
        return _is_torchs(inspect.getclosurevars(hook).nonlocals.get("fn"))
    return owner.startswith("torch.")


def _real_storages(values: Any) -> list[torch.UntypedStorage]:
    return [
        each.untyped_storage() for each in tensors_in(values) if type(each) is Tensor and is_strided(each)
    ]


def trace(
    call: RowCall,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    leading: Any = None,
    *,
    follows_rows: bool = False,
    as_given: bool = False,
    trial: KernelTrial | None = None,
) -> RowFunction:
    """The call on blanks like `inputs`. With `leading`, they have those axes before the last.

    The weights are replaced by stand-ins, unless `as_given`. Opaque kernels are shown to the `trial`.
    """
    first_moves: list[Any] = []
    for _ in range(_ATTEMPTS):
        draws, misses = SharedDraws(with_torchs=True), call.snapshot.objects.cache_misses()
        run = _Trace(call, leading, follows_rows, as_given, trial)
        outcome: Any = run.outcome(inputs, weights)
        if run.has_survivors() and all((gc.collect(age), run.has_survivors())[1] for age in (1, 2)):
            call.snapshot.objects.clear_caches_filled_since(misses)
            run.refuse_survivors_gradients()
            outcome = (
                KeepsTensors,
                "something outside it keeps one of its activations, and would get only a tile",
            )
        first_moves = (moved := draws.moved()) and (first_moves or moved)
        if not moved or threading.active_count() == 1:
            break
    for stream, state in first_moves:
        stream.set(state)
    if isinstance(outcome, tuple):
        raise outcome[0](outcome[1])
    if first_moves:
        raise Untileable("it seeds a generator, or draws from Python's or NumPy's, and each tile would")
    return outcome


def _attributes_of(weights: Sequence[Tensor]) -> list[tuple[str, int]]:
    return [(name, id(value)) for weight in weights for name, value in vars(weight).items()]


class _Trace:
    def __init__(
        self,
        call: RowCall,
        leading: tuple[int, ...] | None,
        follows_rows: bool,
        as_given: bool,
        trial: KernelTrial | None,
    ) -> None:
        self._follows_rows, self._as_given = follows_rows, as_given
        self._call, self._leading, self._mode = call, leading, OnBlanks()
        self._trial, self._thread = trial, threading.current_thread()
        self._tracker: RowTracker | None = None
        self._needs_loss_scale = False
        self._custom_functions: list[type] = []
        self._backward_functions: list[Hashable] = []  # with the values of scalars, which ops do not show
        self._packed: list[Tensor] = []  # those of a detached branch too, which a tile's sample compares
        self._stand_ins: list[weakref.ref[Tensor]] = []
        self._saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def has_survivors(self) -> bool:
        return self._mode.has_live_blanks() or any(each() is not None for each in self._stand_ins)

    def refuse_survivors_gradients(self) -> None:
        """A stand-in that has been kept would take its weight's gradient."""
        region = self._call.region

        def refuse(_: Tensor) -> None:
            raise region.refusal(
                "state that no snapshot reaches has kept a weight's stand-in", "Use `mode: full`"
            )

        for reference in self._stand_ins:
            if (stand_in := reference()) is not None and stand_in.requires_grad:
                stand_in.register_hook(refuse)

    def outcome(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> RowFunction | tuple[type, str]:
        """A failure comes as its kind and text, since an exception would hold its frames' blanks."""
        try:
            # In inference mode, ops such as `matmul` would not be taken apart.
            with without_dispatch_modes(), torch.inference_mode(False), counted(0), Undo() as undo:
                remove_function_modes("ckconf.runtime", undo.callback)
                undo.callback(self._packed.clear)
                with launches_offered_to(self._take):
                    return self._run(inputs, weights, undo)
        except Untileable as error:
            return type(error), str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return (
                Untileable,
                f"without data it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}",
            )

    def _take(self, launch: Launch) -> bool:
        if threading.current_thread() is not self._thread:
            return False
        with without_function_modes():
            is_taken = self._mode.take(launch)
            if is_taken and self._tracker is not None:
                self._tracker.follow_launch(launch)
        return is_taken

    def _run(self, inputs: Sequence[Tensor], originals: Sequence[Tensor], undo: Undo) -> RowFunction:
        call, mode = self._call, self._mode
        weights = list(originals) if self._as_given else call.stand_ins(originals)
        self._stand_ins = [
            weakref.ref(new) for new, old in zip(weights, originals, strict=True) if new is not old
        ]
        leaves = [
            self._blank_like(t).requires_grad_(g.needs_grad)
            for t, g in zip(inputs, call.snapshot.inputs, strict=True)
        ]
        mode.rows = row_count(leaves[0])
        with mode, torch.set_grad_enabled(call.has_graph):
            rows = [
                leaf.clone() for leaf in leaves
            ]  # autograd would refuse a write to a leaf in its own words
        args, kwargs, contents = call.enter(rows, weights, undo, is_probe=True)
        remove_function_modes("ckconf.runtime", undo.callback)
        attributes = _attributes_of(weights)
        tracker = self._tracker = RowTracker(rows, self._trial) if self._follows_rows else None
        flow = Flow(rows)
        watching, masks = _Watching(weights, flow), GivenMasks(row_count(rows[0]), None)
        transcript, generators = transcript_for(weights), self._generator_states()
        with mode, torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor):
            with tracker or nullcontext(), watching, masks, transcript:
                output = call.forward(*args, **kwargs)
            self._check_result(output, rows, tracker)
            flow.note("return", output, output)
            function = RowFunction(output.shape[-1], output.dtype, output.device, (), frozenset())
            function.strides = None if output.is_contiguous() else output.stride()
            node = output.view_as(
                output
            ).grad_fn  # in torch 2.11, a custom Function's node dies with its output
            del output
            if (
                tracker is not None
            ):  # with only the graph left, whatever is still alive is what backward reads
                function.unread = tracker.unread_products()
            function.arrivals = self._follow_graph(
                node, [*leaves, *weights], tracker, watching.asked_for_nodes, contents
            )
            function.trained = tuple(sorted(function.arrivals))
            besides = (*watching.strangers, *flow.entries, *self._backward_functions)
            function.ops, function.steps = (*mode.ops, *besides), (*mode.steps, *besides)
            function.kernels, self._tracker = tuple(mode.kernels), None
            function.assignments = self._flags_set(contents, lambda: call.forward(*args, **kwargs))
        if _attributes_of(weights) != attributes:
            raise Untileable("its forward sets an attribute of a weight")
        if generators != self._generator_states():
            raise Untileable("it draws from a generator of its own, and each tile would")
        function.read = frozenset(
            p for p, w in enumerate(weights) if (memory := memory_of(w)) is None or memory in mode.read
        )
        function.saves_input = all(tensor.untyped_storage() in self._saved for tensor in rows)
        function.dropouts, function.transcript = tuple(masks.met), transcript.entries
        function.has_custom_backward = bool(self._custom_functions)
        function.has_users_backward = any(is_own_module(each.__module__) for each in self._custom_functions)
        function.needs_loss_scale = self._needs_loss_scale
        return function

    def _blank_like(self, tensor: Tensor) -> Tensor:
        if self._leading is None:
            return self._mode.blank(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        return self._mode.blank((*self._leading, tensor.shape[-1]), None, tensor.dtype, tensor.device)

    def _pack(self, tensor: Tensor) -> Tensor:
        self._saved.update([tensor.untyped_storage()] if isinstance(tensor, Blank) else ())
        self._packed.append(packed := alias(tensor))
        return packed

    def _generator_states(self) -> bytes:
        return pickle.dumps([stream.get() for stream, _ in self._call.snapshot.objects.generators])

    def _check_result(self, output: Any, rows: list[Tensor], tracker: RowTracker | None) -> None:
        if not isinstance(output, Tensor) or output.shape[:-1] != rows[0].shape[:-1] or not output.ndim:
            raise MixesRows("its result is not one tensor with a row for each token")
        if any(map(version_of, rows)):
            raise Untileable("it writes to its input")
        if tracker is not None:
            tracker.check_result(output)
        if any(storage_of(output) is storage_of(each) for each in rows):
            raise Untileable("it returns its input, or a view of that")
        if vars(output) or not (isinstance(output, Blank) and is_gapless(output)):
            raise Untileable("its result is not a plain, dense tensor that follows from its input")

    def _follow_graph(
        self, root: Any, leaves: list[Tensor], tracker: RowTracker | None, may_have_hooks: bool, contents: Any
    ) -> tuple[int, ...]:
        """The numbers of the leaves that the graph reaches, in the order of their gradients.

        Each custom backward is traced on the way.
        """
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        seen, pending = {None}, [root]
        reached: dict[int, tuple[int, int]] = {}  # the latest node runs first, and a leaf waits for all
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                for place, (following, _) in enumerate(node.next_functions):
                    pending.append(following)
                    if hasattr(following, "variable"):
                        number, turn = numbers.get(id(following.variable), -1), (-node_number(node), place)
                        reached[number] = max(reached.get(number, turn), turn)
                self._needs_loss_scale |= any(needs_loss_scale(each[1]) for each in output_layouts_of(node))
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    before = contents.now()
                    self._trace_backward(node, tracker)
                    if before.assignments() != []:
                        raise Untileable("a custom backward changes its state, and each tile's would")
                    self._custom_functions.append(function_class_of(node))
                if may_have_hooks and hooks_of_node(node):
                    raise Untileable("it watches a gradient, and would be given each tile's")
        if -1 in reached:
            raise Untileable("it trains a tensor that is neither its input nor its own parameter")
        return tuple(sorted(reached, key=reached.__getitem__))

    def _trace_backward(self, node: Any, tracker: RowTracker | None) -> None:
        """It must take rows to rows. A weight's gradient need not be the sum of the tiles'."""
        cotangents = [
            self._mode.blank(shape, None, dtype, device) for shape, dtype, device in output_layouts_of(node)
        ]
        try:
            if tracker is not None:
                tracker.add_rows(cotangents)
                tracker.protected.clear()  # as without tiles, backward may overwrite what it saved
            with torch.no_grad(), tracker or nullcontext(), _Watching(), TileTranscript({}) as transcript:
                gradients = node.apply(*cotangents)
            self._backward_functions += transcript.entries
            gradients = gradients if isinstance(gradients, tuple) else (gradients,)
            for gradient, is_needed in zip(gradients, node.needs_input_grad, strict=False):
                if is_needed and gradient is None:
                    raise Untileable("it gives an input no gradient")
                if is_needed and tracker is not None:
                    tracker.check_result(gradient)
        except Untileable as error:
            raise Untileable(f"in the backward of {node.name().removesuffix('Backward')}, {error}") from None

    def _flags_set(
        self, contents: Any, run_again: Callable[[], Any]
    ) -> list[tuple[dict[str, Any], str, Any]]:
        """A forward may set attributes to constants, if a second run would change nothing."""
        assignments = contents.assignments()
        if assignments is None:
            raise Untileable("its forward changes its state or keeps an activation, and each tile would")
        if assignments:
            settled = contents.now()
            with GivenMasks(0, None):
                run_again()
            if (later := settled.assignments()) != []:
                name = f"the attribute `{later[0][1]}`" if later else "its state"
                raise Untileable(f"its forward changes {name}, and each tile would")
        return assignments
