"""The scratch memory of CUDA's reductions.

When there are few results and each has many terms, several thread blocks share a result. Each writes its
partial sums to a buffer, whose size follows from the strides and from the size of the card.
"""

from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import NamedTuple

from torch import Tensor

from ckconf.cards import Card
from ckconf.devices.requests import OpCall

_WARP = 32
_THREADS = 512  # in a block
_FEWEST_TERMS, _MOST_TERMS = 16, 256  # for each thread
_INDEX_LIMIT = 2**31 - 1


class _Axis(NamedTuple):
    size: int
    step: int  # in elements of the input
    result_step: int  # 0 if the axis is reduced


def reduce(call: OpCall, card: Card, source: Tensor, dims: Iterable[int] | None, state: int) -> None:
    """Notes a reduction of `source` over `dims`, by default all, whose running state has `state` bytes."""
    if not source.numel():
        return
    axes, width = _axes(source, dims), source.element_size()
    pieces = list(_pieces(axes, width))
    if len(pieces) > 1 and state > width:  # partial results wait in full precision
        call.take(state * prod(axis.size for axis in axes if axis.result_step))
    for piece in pieces:
        call.borrow(*_buffers(piece, card, width, state, int(source.storage_offset())))


def _axes(source: Tensor, dims: Iterable[int] | None) -> list[_Axis]:
    """The reduced axes and then the others, each from the fastest on, and merged where they can be."""
    reduced = {dim % max(source.dim(), 1) for dim in dims or range(source.dim())}
    axes, result_step = [], 1
    for dim in reversed(range(source.dim())):
        if source.shape[dim] > 1:
            axes.append(_Axis(source.shape[dim], source.stride(dim), 0 if dim in reduced else result_step))
            result_step *= 1 if dim in reduced else source.shape[dim]
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: (axis.result_step, axis.step)):
        last = merged[-1] if merged else None
        if last and (last.size * last.step, last.size * last.result_step) == (axis.step, axis.result_step):
            merged[-1] = last._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return merged


def _pieces(axes: list[_Axis], width: int) -> Iterator[list[_Axis]]:
    """The kernel's offsets have 32 bits, so a larger tensor is halved along its longest extent."""
    extents = [(axis.size - 1) * max(axis.step, axis.result_step) * width for axis in axes]
    if max(sum(extents) + 1, prod(axis.size for axis in axes)) <= _INDEX_LIMIT:
        yield axes
        return
    longest = max(range(len(axes)), key=lambda index: (extents[index], axes[index].size))
    whole = axes[longest]
    for size in {whole.size // 2, whole.size - whole.size // 2}:  # a second of one size adds nothing
        yield from _pieces([*axes[:longest], whole._replace(size=size), *axes[longest + 1 :]], width)
    yield []


def _buffers(axes: list[_Axis], card: Card, width: int, state: int, offset: int) -> tuple[int, ...]:
    """The sizes of the partial results and of their semaphores; none if no result is shared."""
    reduced = [axis for axis in axes if not axis.result_step]
    kept = [axis for axis in axes if axis.result_step]
    if not reduced:
        return ()
    terms, results = prod(axis.size for axis in reduced), prod(axis.size for axis in kept)
    along_rows = not kept or reduced[0].step < kept[0].step  # a warp's lanes share a result
    vector = 1  # results for each thread
    if along_rows:
        loads_vectors = reduced[0].step == 1 and terms >= 128 and len(reduced) == 1
        across, down = terms // (8 if width == 2 else 4) if loads_vectors else terms, results
    else:
        if kept[0].step == 1:
            vector = gcd(4, offset, kept[0].size, *(axis.step for axis in axes if axis is not kept[0]))
        across, down = results // vector, terms
    threads = _THREADS // vector
    across, down = (min(1 << (each.bit_length() - 1), threads) for each in (across, down))
    rows = min(down, threads // min(across, _WARP))
    columns = min(across, threads // rows)
    each_thread = _ceiling(terms, columns if along_rows else 1)
    if each_thread < min(rows * _FEWEST_TERMS, _MOST_TERMS):
        return ()
    each_thread = _ceiling(terms, rows * (columns if along_rows else 1))
    blocks = _ceiling(results // vector, 1 if along_rows else columns)
    room = card.multiprocessors * (_threads_per_multiprocessor(card) // (rows * columns))
    if each_thread < _MOST_TERMS or blocks > room:
        return ()
    most, fewest = (_ceiling(each_thread, each) for each in (_FEWEST_TERMS, _MOST_TERMS))
    sharing = max(min(_ceiling(room, blocks), most), fewest)
    if sharing == 1:
        return ()
    return state * results * sharing * (1 if along_rows else columns * vector), 4 * blocks


def _threads_per_multiprocessor(card: Card) -> int:
    return {(7, 5): 1024, (8, 0): 2048, (9, 0): 2048, (10, 0): 2048}.get(card.capability, 1536)


def _ceiling(number: int, divisor: int) -> int:
    return -(-number // divisor)
