"""Measures a kernel's scratch memory by running it on zeros.

A small call runs as it is. A large one runs with its axes cut short, and again with each of them doubled. An
allocation that doubled too is scaled up to the real length, and one that stayed the same is left so.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckconf._torch.onednn import allocations_of, onednn_settings

_WORK_PER_THREAD = 2**28  # float32 multiply-adds, which take a core about 10 ms
_MOST_THREADS = 16  # that can be counted on to have a core each
_MOST_BYTES = 2**27  # of a call that is run as it is
_MOST_SHORT_BYTES = 2**28  # of the arguments of one that was cut short
_SLACK = 0.02  # for the alignment and the headers that keep a size from doubling exactly


class Dim(NamedTuple):
    """A tensor's dimension that loses `step` elements for each that the axis loses."""

    axis: str
    step: int


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def resized(self, shape: tuple[int, ...]) -> "_Layout":
        """With the same order of dimensions, the same ones broadcast, and gaps after the same ones."""
        strides, old_span, span = list(self.strides), 1, 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], self.shape[dim], -dim)):
            if self.strides[dim] and self.shape[dim] > 1:
                strides[dim] = span * (1 if self.strides[dim] == old_span else 2)
                old_span, span = self.strides[dim] * self.shape[dim], strides[dim] * shape[dim]
            elif self.strides[dim]:
                strides[dim] = span
        return _Layout(shape, tuple(strides), self.dtype)

    def zeros(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu").zero_()


class _Allocation(NamedTuple):
    nbytes: int
    born: int
    died: int | None  # None for a result


# Takes real arguments, does whatever must not be counted, and gives the call to be measured.
Launcher = Callable[..., Callable[[], object]]


@dataclass(frozen=True)
class Problem:
    """A call, and how to make it smaller."""

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    dims: Mapping[int | str, Sequence[Dim | None]]  # by the argument's position or name
    lengths: Mapping[str, int]  # of the axes
    short: Mapping[str, int]  # lengths at which the kernel is the same, and quick
    work: int  # its time, in float32 multiply-adds
    nbytes: int  # of its arguments and results
    launcher: Launcher = partial
    pools_buffers: bool = False  # one allocation holds several, so that only a part of it may grow

    def shape(self, argument: int | str, lengths: Mapping[str, int]) -> tuple[int, ...]:
        tensor = self.args[argument] if isinstance(argument, int) else self.kwargs[argument]
        return tuple(
            size if dim is None else size - (self.lengths[dim.axis] - lengths[dim.axis]) * dim.step
            for size, dim in zip(tensor.shape, self.dims.get(argument) or [None] * tensor.dim(), strict=True)
        )

    def shortened(self) -> dict[str, int]:
        """The lengths at which the kernel is run."""
        most_work = _WORK_PER_THREAD * min(torch.get_num_threads(), _MOST_THREADS)
        if self.work <= most_work and self.nbytes <= _MOST_BYTES:
            return dict(self.lengths)
        return {
            axis: self.short[axis] if length > 2 * self.short.get(axis, length) else length
            for axis, length in self.lengths.items()
        }

    def scratch_bytes(self) -> int:
        lengths = self.shortened()
        if self._argument_bytes(lengths) > _MOST_SHORT_BYTES:
            # Only weights that cannot be cut are so large. oneDNN makes a reordered copy of its arguments.
            return self._argument_bytes(self.lengths)
        base = self._run(lengths)
        sizes: list[float] = [each.nbytes for each in base]
        for axis in (axis for axis in lengths if lengths[axis] < self.lengths[axis]):
            doubled, factor = {**lengths, axis: 2 * lengths[axis]}, self.lengths[axis] / lengths[axis]
            # A convolution's borders keep its input from doubling exactly.
            ratios = {prod(self.shape(key, doubled)) / prod(self.shape(key, lengths)) for key in self.dims}
            least, most = min(ratios - {1}), max(ratios)
            for index, growth in _growths(base, self._run(doubled)):
                if least * (1 - _SLACK) <= growth <= most * (1 + _SLACK):
                    sizes[index] *= 1 + (min(growth, most) - 1) * (factor - 1)
                elif self.pools_buffers and 1 < growth < least:
                    sizes[index] *= factor ** (growth - 1)  # the geometric mean of its parts' factors
        return round(_peak_less_results(base, sizes))

    def _argument_bytes(self, lengths: Mapping[str, int]) -> int:
        return sum(
            prod(self.shape(position, lengths)) * each.element_size()
            for position, each in enumerate(self.args)
            if isinstance(each, Tensor)
        )

    def _run(self, lengths: Mapping[str, int]) -> tuple[_Allocation, ...]:
        def frozen(argument: int | str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return tuple(value) if isinstance(value, list) else value
            layout = _Layout(tuple(value.shape), value.stride(), value.dtype)
            return layout if lengths == self.lengths else layout.resized(self.shape(argument, lengths))

        args = tuple(frozen(*each) for each in enumerate(self.args))
        kwargs = tuple((name, frozen(name, value)) for name, value in self.kwargs.items())
        return _allocations(self.launcher, self.op, args, kwargs, onednn_settings())


@lru_cache(maxsize=4096)
def _allocations(launcher: Launcher, op: Any, args: Any, kwargs: Any, _: object) -> tuple[_Allocation, ...]:
    def real(value: Any) -> Any:
        return value.zeros() if isinstance(value, _Layout) else value

    def measure() -> list[int]:
        torch.get_num_threads()  # hands this thread's OpenMP the process's count
        call = launcher(op, *map(real, args), **{name: real(value) for name, value in kwargs})

        def run() -> None:
            results = call()
            torch.empty(1, dtype=torch.uint8)  # marks the end of the call
            del results  # while profiled, or a later profile would take their addresses for its own

        return allocations_of(run)

    # A new thread has no dispatch mode, autocast or profiler.
    with ThreadPoolExecutor(1) as thread:
        events = thread.submit(measure).result()
    end = max(time for time, nbytes in enumerate(events) if nbytes > 0)
    allocations: list[_Allocation] = []
    live: dict[int, list[int]] = {}
    for time, nbytes in enumerate(events[:end]):
        if nbytes > 0:
            live.setdefault(nbytes, []).append(len(allocations))
            allocations.append(_Allocation(nbytes, time, None))
        elif live.get(-nbytes):
            index = live[-nbytes].pop()
            allocations[index] = allocations[index]._replace(died=time)
    return tuple(allocations)


def _growths(before: Sequence[_Allocation], after: Sequence[_Allocation]) -> list[tuple[int, float]]:
    """By what factor each allocation grew. Where one run made more, its smallest have no counterpart."""

    def largest(allocations: Sequence[_Allocation]) -> list[int]:
        by_size = sorted(range(len(allocations)), key=lambda index: -allocations[index].nbytes)
        return sorted(by_size[: min(len(before), len(after))])

    pairs = zip(largest(before), largest(after), strict=True)
    return [(old, after[new].nbytes / before[old].nbytes) for old, new in pairs]


def _peak_less_results(allocations: Sequence[_Allocation], sizes: Sequence[float]) -> float:
    changes = {}
    for allocation, size in zip(allocations, sizes, strict=True):
        changes[allocation.born] = size
        if allocation.died is not None:
            changes[allocation.died] = -size
    levels = list(accumulate((changes[time] for time in sorted(changes)), initial=0.0))
    return max(levels) - levels[-1]
