"""Cutting rows into tiles, and reading the rows of a tile."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Which rows, by their place in row-major order. An array stays on the host, so nothing waits for a device.
Places = slice | np.ndarray


class _Repeats(threading.local):
    count = 1


_repeats = _Repeats()


def repeats() -> int:
    """How many ops of a real step the op that is running stands for. Only an estimate sees other than 1."""
    return _repeats.count


@contextmanager
def counted(times: int) -> Iterator[None]:
    outer = _repeats.count
    _repeats.count = outer * times
    try:
        yield
    finally:
        _repeats.count = outer


def tiles(count: int, size: int, *, has_values: bool) -> Iterator[slice]:
    """The tiles of `count` rows. Without values, one tile stands for all of those in the middle."""
    every = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    if has_values or len(every) <= 3:
        yield from every
        return
    yield every[0]  # it makes the accumulators
    with counted(len(every) - 2):
        yield every[1]
    yield every[-1]


def row_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def as_index(places: Places, device: torch.device) -> slice | Tensor:
    if isinstance(places, slice):
        return places
    if len(places) and (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return torch.from_numpy(np.array(places)).to(device, non_blocking=True)


def _locate(tensor: Tensor, places: Places) -> tuple[Tensor, Any]:
    """A view of the tensor, and the index of those rows in it."""
    axes = [
        (size, stride) for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size != 1
    ]
    if all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return tensor.view(row_count(tensor), tensor.shape[-1]), as_index(places, tensor.device)
    if isinstance(places, slice):
        places = np.arange(places.start, places.stop)
    coordinates = torch.from_numpy(np.stack(np.unravel_index(places, tensor.shape[:-1])))
    return tensor, coordinates.to(tensor.device, non_blocking=True).unbind()


def take_rows(tensor: Tensor, places: Places) -> Tensor:
    """Those rows as a matrix. The other rows are never copied, whatever the strides."""
    view, index = _locate(tensor, places)
    return view[index]


def put_rows(tensor: Tensor, places: Places, rows: Tensor) -> None:
    view, index = _locate(tensor, places)
    view[index] = rows
