"""A run's requests to one device's allocator, from loading the model on, and their replay."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from ckconf.devices.cuda.allocator import Block, CachingAllocator
from ckconf.devices.cuda.allocator_settings import AllocatorSettings

_MOST_REPEATS = 6  # of the last step. The cache has settled long before in every run that was tried.


class Event(NamedTuple):
    key: int  # shared by an allocation and its free
    nbytes: int  # 0 for a free
    stream: int = 0


class Replay(NamedTuple):
    """The allocator's peaks, up to the end or to where it ran out of memory."""

    completed: bool
    allocated_bytes: int
    reserved_bytes: int


class History:
    """`start` has the events before the last step that was traced. Every later step repeats that `step`.

    `checked` is the same step when regions check themselves in it, and so free some tensors later.
    """

    def __init__(self, start: Sequence[Event], step: Sequence[Event], checked: Sequence[Event]) -> None:
        self._first = _packed([*start, *checked])
        sizes = {key: nbytes for key, nbytes, _ in start if nbytes}
        freed = {key for key, nbytes, _ in step if not nbytes}
        # What outlives the step either replaces something of its size from the step before, or is made once.
        replaced: dict[int, deque[int]] = defaultdict(deque)
        for key, nbytes, _ in step:
            if not nbytes and key in sizes:
                replaced[sizes[key]].append(key)
        survivors = [(key, nbytes) for key, nbytes, _ in step if nbytes and key not in freed]
        self._successors = {key: replaced[nbytes].popleft() for key, nbytes in survivors if replaced[nbytes]}
        once = {key for key, _ in survivors if key not in self._successors}.union(*replaced.values())
        kinds = [step] if step == checked else [checked, step]
        self._later = np.stack([_packed(event for event in kind if event.key not in once) for kind in kinds])

    def towards(self, other: "History", share: float) -> "History | None":
        """Each request's size `share` of the way to its size in `other`. None if the requests differ."""
        if (
            not np.array_equal(self._first[:, ::2], other._first[:, ::2])
            or self._later.shape != other._later.shape
        ):
            return None
        between = copy(self)
        between._first = _interpolated(self._first, other._first, share)
        between._later = _interpolated(self._later, other._later, share)
        return between

    def most_requested(self) -> int:
        """The peak of the bytes asked for, with no allocator in between."""
        keys, sizes, _ = self._first.T
        size_of = np.bincount(keys, sizes)
        return int(np.where(sizes > 0, sizes, -size_of[keys]).cumsum().max(initial=0))

    def replay(self, settings: AllocatorSettings, capacity: float = float("inf")) -> Replay:
        allocator = CachingAllocator(settings, capacity)
        live: dict[int, Block] = {}
        completed = _play(self._first.tolist(), allocator, live)
        later = self._later.tolist()
        seen: list[list[list[int]]] = []
        while completed and len(seen) < _MOST_REPEATS and (cache := allocator.free_sizes()) not in seen:
            seen.append(cache)
            for step in later:
                live.update({old: live.pop(new) for new, old in self._successors.items()})
                if not (completed := _play(step, allocator, live)):
                    break
        return Replay(completed, allocator.peak_allocated, allocator.peak_reserved)


def _interpolated(events: np.ndarray, others: np.ndarray, share: float) -> np.ndarray:
    sizes, between = events[..., 1], events.copy()
    between[..., 1] = np.where(sizes > 0, (sizes + share * (others[..., 1] - sizes)).round().clip(min=1), 0)
    return between


def _packed(events: Iterable[Event]) -> np.ndarray:
    """An estimate keeps its history, which as tuples would take several times the memory."""
    return np.array(list(events), np.int64).reshape(-1, 3)


def _play(events: list[list[int]], allocator: CachingAllocator, live: dict[int, Block]) -> bool:
    for key, nbytes, stream in events:
        if not nbytes:
            allocator.free(live.pop(key))
        elif (block := allocator.allocate(nbytes, stream)) is not None:
            live[key] = block
        else:
            return False
    return True
