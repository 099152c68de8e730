"""One call of a module, made repeatable on other rows and with other tensors for its weights."""

import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.modules import global_hooks, hooks_its_last_op
from ckconf._torch.settings import function_mode_of
from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.call import Call
from ckconf.runtime.modes.full import HIDDEN_STATE
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.region import Region
from ckconf.runtime.replay.objects import Entered
from ckconf.runtime.replay.scope import is_harmless_hook
from ckconf.runtime.replay.snapshot import Purpose, Snapshot
from ckconf.runtime.replay.transcript import Transcript
from ckconf.runtime.residency.zero3 import restore_linear
from ckconf.runtime.saved.pinning import DataWatcher
from ckconf.runtime.tensors import is_strided
from ckconf.runtime.undo import Undo


class Untileable(Exception):
    """Says why tiles might not give the module's own result. It completes "it cannot be tiled: ..."."""


class MixesRows(Untileable):
    """The module is no function of rows at all, so a rule that is not `optional` is mistaken."""


@contextmanager
def refusing_obstacles(region: Region) -> Iterator[None]:
    """For tiles that run after their call has returned, when it is too late to run whole."""
    try:
        yield
    except Untileable as error:
        raise region.refusal(str(error), HIDDEN_STATE) from None


class TileTranscript(Transcript):
    """While it is on, the regions inside the tiled module stand aside."""

    def label(self, operand: Any) -> Hashable:
        if (label := super().label(operand)) is not None or type(operand) is not Tensor:
            return label
        with hidden_from_modes():
            return (
                None if operand.ndim or operand.requires_grad or not operand.is_cpu else repr(operand.item())
            )


class RowCall:
    """Its weights are the tensors that it finds besides its inputs, in the order of `snapshot.state`."""

    def __init__(self, region: Region, call: Call) -> None:
        self.region, self.module, self.forward = region, call.module, call.forward
        self.snapshot = snapshot = Snapshot(region, call, Purpose.TILES)
        self.has_values, self.has_graph = snapshot.has_values, torch.is_grad_enabled()
        inputs = inputs_of(call)
        self._ndim = inputs[0].ndim if inputs else 0
        if self._ndim < 2 or not inputs[0].is_floating_point():
            raise MixesRows("its first tensor is not a floating-point one with an axis of tokens")
        if any(tensor.is_nested or tensor.shape[:-1] != inputs[0].shape[:-1] for tensor in inputs):
            raise MixesRows("its inputs do not all have one row for each token")
        if not all(map(is_strided, inputs)):
            raise Untileable("its inputs are not all plain tensors")
        if set(map(id, inputs)) != set(map(id, snapshot.input_tensors)) or any(map(vars, inputs)):
            raise Untileable("it takes tensors inside a container, or ones that are more than rows")
        if function_mode_of(DataWatcher) is not None:
            raise Untileable(
                "its code, or that of a region around it, reads or writes an activation's `data`"
            )
        if snapshot.calls_unreached:
            raise Untileable(
                "it calls an object that no snapshot reaches, such as a queue, and each tile would"
            )
        if snapshot.objects.has_own_cache:
            raise Untileable(
                "its code has a function under `lru_cache`, which would keep what a tile gave it"
            )
        if hooks_its_last_op(call.module):
            raise Untileable("`register_backward_hook` has put a hook on its last op")
        self._sources = [
            (each, weakref.ref(each.untyped_storage())) for each in inputs if call.keeper.is_idle
        ]
        for hook in (*snapshot.objects.hooks, *(global_hooks() if any(call.module.children()) else ())):
            if not is_harmless_hook(hook):
                raise Untileable("a hook on one of its submodules would be given tiles")

    def tensors(self, numbers: Sequence[int]) -> list[Tensor]:
        """The inputs are numbered first, and then the weights."""
        found = [*self.snapshot.input_tensors, *self.snapshot.state_tensors]
        return [found[number] for number in numbers]

    def check_sources(self) -> None:
        """Call in backward if the module saves its input, since autograd would read that as it now is."""
        if any(tensor.untyped_storage() is not storage() for tensor, storage in self._sources):
            raise self.region.refusal("its input was given other `data` before backward", "Use `mode: full`")

    def stand_ins(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """For each weight that needed a gradient, a leaf with its values and attributes but not its hooks."""
        pairs = zip(self.snapshot.state, weights, strict=True)
        return [
            _stand_in(weight, guard.needs_grad)
            if self.has_graph and (guard.needs_grad or weight.requires_grad)
            else weight
            for guard, weight in pairs
        ]

    def enter(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], undo: Undo, *, is_probe: bool = False
    ) -> Entered:
        guards = self.snapshot.inputs + self.snapshot.state
        entered = self.snapshot.enter(
            dict(zip(guards, (*inputs, *weights), strict=True)), undo, is_probe=is_probe
        )
        restore_linear(undo)
        without_autocast_cache(undo)
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        torch.set_grad_enabled(self.has_graph)
        return entered

    def shaped(self, matrix: Tensor) -> Tensor:
        """Some rows, with as many axes as the call's input has."""
        return matrix.contiguous().view(*[1] * (self._ndim - 2), *matrix.shape)


def inputs_of(call: Call) -> list[Tensor]:
    return [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]


def width_and_rows(call: Call) -> tuple[int, int] | None:
    """Of the call's first tensor. None if one is empty. What has no rows counts as too many for a tile."""
    inputs = inputs_of(call)
    if not (inputs and inputs[0].ndim and is_strided(inputs[0])):
        return 1, sys.maxsize
    return (inputs[0].shape[-1], row_count(inputs[0])) if all(each.numel() for each in inputs) else None


def transcript_for(weights: Sequence[Tensor]) -> TileTranscript:
    return TileTranscript({id(weight): (place,) for place, weight in enumerate(weights)})


def without_autocast_cache(undo: Undo) -> None:
    """It would hold a cast of every stand-in until the outermost block ends."""
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def like_weight(weight: Any, values: Tensor) -> Tensor:
    """`values` as the kind of tensor that `weight` is, with its attributes."""
    tensor = values.detach()
    if type(weight) is nn.Parameter:
        tensor = nn.Parameter(tensor, requires_grad=False)
    if is_strided(weight):
        vars(tensor).update(vars(weight))
    return tensor


def _stand_in(weight: Tensor, needs_grad: bool) -> Tensor:
    return like_weight(weight, weight).requires_grad_(needs_grad)
