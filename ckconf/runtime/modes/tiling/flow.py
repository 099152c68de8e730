"""Which result feeds which function in a traced call, so that a choice made by the length shows."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.replay.transcript import is_unrecorded
from ckconf.runtime.tensors import tensors_in


class _Source(NamedTuple):
    entry: int  # of the function that made the tensor, or -1 for an input
    place: int  # among that function's results
    has_rows: bool


class Flow:
    """Each entry has the sources of a function's operands, and the shape of a row of each of its results."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.entries: list[Hashable] = []
        self._rows = row_count(inputs[0])
        self._sources = WeakIdKeyDictionary({each: _Source(-1, at, True) for at, each in enumerate(inputs)})

    def note(self, name: str, operands: Any, result: Any) -> None:
        if not (results := list(tensors_in(result))):
            return
        sources = [self._sources.get(each) for each in tensors_in(operands)]
        if is_unrecorded(name):  # it passes its first operand on
            for each in results if sources else ():
                self._sources[each] = sources[0]
            return
        has_rows = any(each is not None and each.has_rows for each in sources)
        for place, each in enumerate(results):
            self._sources[each] = _Source(len(self.entries), place, has_rows)
        self.entries.append((*sources, *(self._shape_of_a_row(each) for each in results if has_rows)))

    def _shape_of_a_row(self, tensor: Tensor) -> tuple[int, ...] | None:
        shape = [size for size in tensor.shape if size != 1]
        counts = list(accumulate(shape, mul))
        return tuple(shape[counts.index(self._rows) + 1 :]) if self._rows in counts else None
