"""Shows that a call treats each row by itself, before it is run on tiles.

On a few rows, every op must work within a row, and must be the op that runs at the real length.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack

from torch import Tensor

from ckconf.runtime.modes.tiling.call import RowCall, Untileable
from ckconf.runtime.modes.tiling.dropout import noting_generator_writes
from ckconf.runtime.modes.tiling.opaque import KernelTrial
from ckconf.runtime.modes.tiling.row_tracker import RowMatmul
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.trace import KeepsTensors, RowFunction, trace

_MOST_TRIED = 261  # rows for an opaque kernel: more than two of its blocks, and no whole number of them
_MOST_REMEMBERED = 64

Findings = dict[Hashable, Mapping[int, RowMatmul]]


class Study:
    """Remembers what it found of a list of ops. Like layers may share their `independent` ones."""

    def __init__(self, independent: Findings) -> None:
        self._independent = independent
        self._dependent: dict[Hashable, tuple[type, str]] = {}
        self._obstacle: str | None = None

    def row_function(self, call: RowCall, tile: int = 0) -> RowFunction:
        """What the call does to a row, if tiles would give the same. Else raises `Untileable`.

        With `tile`, it tries that many rows too, for a caller that cannot run whole once it has begun.
        """
        if self._obstacle is not None:
            raise Untileable(self._obstacle)
        inputs, weights = call.snapshot.input_tensors, call.snapshot.state_tensors
        try:
            function = trace(call, inputs, weights)
            function.unread = self._unread_products(call, function)
            leading = (*[1] * (inputs[0].ndim - 2), tile)
            if (
                tile > 1
                and trace(call, inputs, weights, leading, as_given=True).transcript != function.transcript
            ):
                raise Untileable("its ops depend on the number of tokens, or on a weight's identity")
        except KeepsTensors as error:
            self._obstacle = str(error)
            raise
        if function.dropouts and not all(map(_is_in_row_order, inputs)):
            raise Untileable("its input is transposed, so dropout would draw other masks for tiles")
        if function.dropouts and function.device != inputs[0].device:
            raise Untileable("it moves its input to another device, and applies dropout")
        return function

    def _unread_products(self, call: RowCall, function: RowFunction) -> Mapping[int, RowMatmul]:
        key = type(call.module), function.ops, *(function.transcript or ()), function.trained
        key += (bool(function.kernels) and call.has_values,)  # an estimate tries no kernel
        if (unread := self._independent.get(key)) is None:
            if (known := self._dependent.get(key)) is not None:
                raise known[0](known[1])
            for findings in (self._independent, self._dependent):
                if len(findings) >= _MOST_REMEMBERED:
                    findings.pop(next(iter(findings)), None)
            try:
                unread = self._independent[key] = _study(call, function)
            except Untileable as error:
                self._dependent[key] = type(error), str(error)
                raise
        return unread


def _study(call: RowCall, whole: RowFunction) -> Mapping[int, RowMatmul]:
    inputs: Sequence[Tensor] = call.snapshot.input_tensors
    # No axis of tokens may have size 1, since an op along it would then mix nothing.
    outer = inputs[0].ndim - 2
    sizes, trial = [(*[2] * outer, 3), (*[3] * outer, 4)], None
    if whole.kernels:
        tokens = min(row_count(inputs[0]), _MOST_TRIED) // 3**outer
        sizes = [(*[3] * outer, max(tokens, 4)), sizes[0]]
        trial = KernelTrial(math.prod(sizes[1]), has_values=call.has_values)
    weights = call.snapshot.state_tensors
    with ExitStack() as stack:
        writes = stack.enter_context(noting_generator_writes()) if whole.dropouts else []
        few = [trace(call, inputs, weights, each, follows_rows=True, trial=trial) for each in sizes]
    if writes:
        raise Untileable("it sets a generator's state around its dropout, whose masks are drawn beforehand")
    for each in few:
        if (each.steps, each.transcript, each.dropouts, each.trained) != (
            whole.steps,
            whole.transcript,
            whole.dropouts,
            whole.trained,
        ):
            raise Untileable("its ops depend on the number of tokens")
        if [flag[1:] for flag in each.assignments] != [flag[1:] for flag in whole.assignments]:
            raise Untileable("its forward notes the number of tokens in an attribute")
    # An integer that is the same at two lengths counts no rows, so it must be the same at the real one.
    for calls in zip(whole.kernels, *(each.kernels for each in few), strict=True):
        if any(one == other != real for real, one, other in zip(*calls, strict=False)):
            raise Untileable("the arguments of one of its kernels depend on the number of tokens")
    return few[-1].unread


def _is_in_row_order(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)
