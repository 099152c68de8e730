"""Dropout in tiles, with the masks that the untiled module would draw.

A kernel's random numbers depend on the size of its tensor. So each mask is drawn whole, by the same call on
a tensor of the same shape, and every tile takes its rows.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ckconf.runtime.modes.tiling.call import Untileable

_GENERATOR_WRITES = ("set_state", "graphsafe_set_state", "set_offset", "manual_seed")


class Dropout(NamedTuple):
    """One call of dropout in a module's forward."""

    p: float
    in_place: bool
    width: int
    dtype: torch.dtype


def draw_masks(dropouts: Sequence[Dropout], like: Tensor) -> list[Tensor]:
    """For each dropout, whether it keeps each element in the rows of `like`."""

    def draw(each: Dropout) -> Tensor:
        shape = (*like.shape[:-1], each.width)
        return F.dropout(like.new_ones(shape, dtype=each.dtype), each.p, True, each.in_place).bool()

    with torch.no_grad():
        return list(map(draw, dropouts))


@contextmanager
def noting_generator_writes() -> Iterator[list[str]]:
    """Lists this thread's writes to torch's generators, but for ckconf's. `fork_rng` leaves no sign."""
    writes: list[str] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if (
            event == "c_call"
            and function.__name__ in _GENERATOR_WRITES
            and type(function.__self__) is torch.Generator
            and not frame.f_globals["__name__"].startswith("ckconf.")
        ):
            writes.append(function.__name__)

    outer: Any = sys.getprofile()
    try:
        sys.setprofile(note)
        yield writes
    finally:
        # cProfile's profiler is no function, and has to put itself back.
        outer.enable() if hasattr(outer, "enable") else sys.setprofile(outer)


def _dropout_arguments(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input, p, training, inplace


class GivenMasks(TorchFunctionMode):
    """Makes each dropout on `rows` rows use the next of `masks`. With None, it keeps every element."""

    def __init__(self, rows: int, masks: Sequence[Tensor] | None) -> None:
        super().__init__()
        self.met: list[Dropout] = []
        self._rows, self._masks = rows, masks

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.dropout:
            return func(*args, **kwargs)
        tensor, p, training, in_place = _dropout_arguments(*args, **kwargs)
        if not (training and 0 < p < 1):
            return func(*args, **kwargs)
        if not self._rows:  # only what else the run does is of interest
            return tensor if in_place else tensor.clone()
        leading = (math.prod(tensor.shape[:axes]) for axes in range(tensor.ndim))
        if self._rows not in leading or not tensor.is_contiguous():
            raise Untileable("it applies dropout to something other than contiguous rows")
        self.met.append(Dropout(p, in_place, tensor.numel() // self._rows, tensor.dtype))
        if self._masks is not None and len(self.met) > len(self._masks):
            raise Untileable("it applies a dropout to tiles that it did not to the whole")
        if self._masks is None:
            kept = torch.ones_like(tensor, dtype=torch.bool)
        else:
            kept = self._masks[len(self.met) - 1].view(tensor.shape)
        if not (in_place or tensor.is_cpu):  # as the fused kernel does, it scales in single precision
            return (tensor * kept).mul_(1 / (1 - p))
        noise = kept.to(tensor.dtype).div_(1 - p)
        return tensor.mul_(noise) if in_place else tensor * noise
