"""Recipes and the weights that FSDP frees after forward.

Which ops run again, and how often, depends on a rank's lengths and checks. So no op gathers its weights.
A unit's are there during its own backward, and only its outputs are wanted earlier. Each output is
therefore made from copies of small weights, or held, or made within one gather that every rank does.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ckconf._torch.modules import remove_forward_hooks
from ckconf._torch.ops import without_function_modes
from ckconf.runtime.modes.selective.recipes import OpRecipe, RecipeOwner, TapeValue
from ckconf.runtime.modes.selective.tape import Tape
from ckconf.runtime.residency import sharded_parts
from ckconf.runtime.saved.values import Value
from ckconf.runtime.tensors import is_parameter, is_strided, tensors_in, was_freed, whole_storage
from ckconf.runtime.undo import Undo


def follow_sharded_parts(module: nn.Module, tape: Tape, undo: Undo) -> None:
    """For the units inside a region, as PEFT's wrapping makes of each adapter."""
    for part in sharded_parts(module):
        call = _PartCall(tape)
        undo.callback(remove_forward_hooks, part, call.enter, call.leave)
        part.register_forward_pre_hook(call.enter)
        part.register_forward_hook(call.leave, prepend=True)  # before the hook that frees the weights


class _PartCall:
    """Keeps whichever is smaller: copies of the weights that recipes read, or the part's outputs."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._start = tape, 0

    def enter(self, module: nn.Module, args: Any) -> None:
        self._start = len(self._tape.leaves)
        with without_function_modes():
            for weight in filter(is_strided, module.parameters()):
                self._tape.forget(weight)  # the tape has seen FSDP make it, which must not run again

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        tape = self._tape
        if not tape.paused:
            tape.paused = True
            try:
                self._outlast_weights(output)
            finally:
                tape.paused = False

    def _outlast_weights(self, output: Any) -> None:
        tape, leaves, weights = self._tape, self._tape.leaves[self._start :], {}
        for reference, _ in leaves:
            if (value := reference()) is not None and (weight := _weight_in(value)) is not None:
                weights[value] = whole_storage(weight)
                tape.forget(weight)  # so that another call of the part meets it afresh
        tracks = ((each, tape.tracks.find(each)) for each in filter(is_strided, tensors_in(output)))
        outputs = [(each, track) for each, track in tracks if track and track.value and track.value.recipe]
        if sum(each.nbytes for each in weights.values()) <= sum(each.nbytes for each, _ in outputs):
            tape.leaves[self._start :] = [leaf for leaf in leaves if leaf[0]() not in weights]
            for value, storage in weights.items():
                value.tensor, value.origin = storage.detach().clone(), None
        else:
            for tensor, track in outputs:
                track.value = None
                tape.value_of(tensor, track)


def _weight_in(value: TapeValue) -> Tensor | None:
    origin = value.origin
    return value.tensor if origin is not None and is_parameter(origin) and not was_freed(origin) else None


def reads_weights(value: TapeValue) -> bool:
    """Whether making the value takes a weight itself, and not a copy. Ask before the region's call ends."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if _weight_in(value) is not None:
                return True
            pending += value.recipe.inputs if isinstance(value.recipe, OpRecipe) else ()
    return False


def fetch_on_entry(lenders: Sequence[Value], output: Any) -> None:
    """Make the dropped inputs that take a collective as backward enters the call.

    The op that first wants one differs between ranks, and the collectives of the call's parts lie between.
    """
    shared = [
        weakref.ref(each)
        for each in lenders
        if each.original is not None and each.original.is_shared and not isinstance(each.recipe, OpRecipe)
    ]

    def fetch(_: Any) -> None:
        for value in filter(None, (reference() for reference in shared)):
            value.get()

    for node in filter(None, (each.grad_fn for each in tensors_in(output))) if shared else ():
        node.register_prehook(fetch)


class Gathering:
    """The recipe for all of a call's offered outputs, which makes them with the region's weights there."""

    def __init__(self, owner: RecipeOwner, lenders: Sequence[Value]) -> None:
        self.owner, self.inputs = owner, lenders  # those come first, since their regions gather too
        self._outputs: weakref.WeakKeyDictionary[Value, Value] = weakref.WeakKeyDictionary()

    def stand_in(self, output: Value) -> Value:
        self._outputs[value := Value(self)] = output
        return value

    def run(self) -> None:
        assert self.owner.residency is not None
        with Undo() as undo:
            self.owner.residency.bring(self.owner.module, undo)
            for value, output in list(self._outputs.items()):
                if value.tensor is None:
                    value.fill(output.get())
