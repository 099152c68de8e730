"""Where backward enters a call other than by its output, as it does for a loss that forward sets aside.

A call whose parts are gathered together must have them before backward reaches any one. So the first
gradient of a part's result gathers them all. So does the first request for a replay, which would otherwise
gather them once more, and only on the ranks that have such a loss.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from ckconf._torch.autograd import in_backward, next_node_number, node_number
from ckconf._torch.tensors import hidden_from_modes
from ckconf._torch.tiling import running_backward
from ckconf.runtime.tensors import tensors_in


class Entrance:
    """Of one call. Its owner sets `gather` once forward has ended."""

    def __init__(self) -> None:
        self.gather: Callable[[], None] | None = None
        self.first_node = next_node_number()
        self._entered_by: int | None = None

    def enter(self, *_: Any) -> None:
        if self.gather is not None and in_backward() and self._entered_by != running_backward():
            self._entered_by = running_backward()
            self.gather()


_current: ContextVar[Entrance | None] = ContextVar("entrance", default=None)
current_entrance = _current.get


@contextmanager
def new_entrance() -> Iterator[Entrance]:
    token = _current.set(entrance := Entrance())
    try:
        yield entrance
    finally:
        _current.reset(token)


def note_result(result: Any) -> Any:
    """Returns `result`, which is of a module inside the running call. A compiled graph has one node only."""
    if not torch.compiler.is_compiling() and (entrance := _current.get()) is not None:
        with hidden_from_modes():
            for tensor in tensors_in(result):
                if (node := tensor.grad_fn) is not None and node_number(node) >= entrance.first_node:
                    node.register_prehook(entrance.enter)
    return result
