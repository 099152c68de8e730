"""A run's requests to one device's allocator, from loading the model on, and their replay."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import copy
from itertools import chain
from math import inf
from typing import NamedTuple

import numpy as np

from ckconf.devices.cuda.allocator import Block, CachingAllocator, Event
from ckconf.devices.cuda.allocator_settings import MIB, AllocatorSettings

_MOST_REPEATS = 6  # of the last step. The cache has settled long before in every run that was tried.
_BRIEF = 200  # events


class Replay(NamedTuple):
    """The allocator's peaks, up to the end or to where it ran out of memory."""

    completed: bool
    allocated_bytes: int
    reserved_bytes: int
    least_refused: float  # with any capacity from `reserved_bytes` to below this, the run is the same


class History:
    """`start` has the events before the last step that was traced. Every later step repeats that `step`.

    `checked` is the same step when regions check themselves in it, and so free some tensors later.
    `fixed` has the keys of the requests that don't grow with the batch, and `scratch` those inside an op.
    """

    def __init__(
        self,
        start: Sequence[Event],
        step: Sequence[Event],
        checked: Sequence[Event],
        fixed: Sequence[int],
        scratch: Sequence[int],
    ) -> None:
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
        later = [_packed(kind) for kind in ([step] if step == checked else [checked, step])]
        self._first = np.concatenate([_packed(start), later[0]])
        self._later = np.stack([events[~np.isin(events[:, 0], list(once))] for events in later])
        self._fixed, self._scratch = np.array(fixed, np.int64), np.array(scratch, np.int64)
        self._replays: dict[AllocatorSettings, list[Replay]] = {}

    def scaled(self, factor: float) -> "History":
        """A guess at the history of a batch that is `factor` times as large."""
        new = copy(self)
        new._first, new._later, new._replays = self._first.copy(), self._later.copy(), {}
        for events in (new._first, new._later):
            grows = (events[..., 1] > 0) & ~np.isin(events[..., 0], self._fixed)
            events[grows, 1] = (events[grows, 1] * factor).round().clip(min=1)
        return new

    def towards(self, other: "History", share: float, factor: float) -> "History | None":
        """Each request's size `share` of the way to its size in `other`. None if the requests differ.

        If only the ops' scratch memory differs, as a kernel's may with the size, that is scaled by `factor`.
        """
        new = self.scaled(factor)
        for mine, theirs, events in (
            (self._first, other._first, new._first),
            (self._later, other._later, new._later),
        ):
            chosen, matching = mine[..., 1] > 0, theirs[..., 1] > 0
            if not np.array_equal(mine[..., ::2], theirs[..., ::2]):
                chosen, matching = self._results(mine), other._results(theirs)
            if not np.array_equal(mine[chosen, 2], theirs[matching, 2]):
                return None
            sizes = mine[chosen, 1]
            events[chosen, 1] = (sizes + share * (theirs[matching, 1] - sizes)).round().clip(min=1)
        return new

    def without_brief_requests(self) -> "History":
        """Without the many small requests that are soon freed, which hardly move the reserved bytes."""
        keys, sizes, _ = self._first.T
        places = np.arange(len(keys))
        freed_at = np.full(keys.max(initial=0) + 1, np.inf)
        freed_at[keys[sizes == 0]] = places[sizes == 0]
        brief = keys[(sizes > 0) & (sizes <= MIB) & (freed_at[keys] - places < _BRIEF)]
        new = copy(self)
        new._first, new._replays = self._first[~np.isin(keys, brief)], {}
        new._later = np.stack([events[~np.isin(events[:, 0], brief)] for events in self._later])
        return new

    def _results(self, events: np.ndarray) -> np.ndarray:
        """Which events allocate a tensor that outlives its op."""
        return (events[..., 1] > 0) & ~np.isin(events[..., 0], self._scratch)

    def total_requested(self) -> int:
        """The sum of those tensors' sizes."""
        return int(self._first[self._results(self._first), 1].sum())

    def most_requested(self) -> int:
        """The peak of the bytes asked for, with no allocator in between."""
        keys, sizes, _ = self._first.T
        size_of = np.bincount(keys, sizes)
        return int(np.where(sizes > 0, sizes, -size_of[keys]).cumsum().max(initial=0))

    def replay(self, settings: AllocatorSettings, capacity: float = inf) -> Replay:
        known = self._replays.setdefault(settings, [])
        for each in known:
            if each.reserved_bytes <= capacity and (
                capacity < each.least_refused or each.least_refused == inf
            ):
                return each
        allocator = CachingAllocator(settings, capacity)
        live: dict[int, Block] = {}
        completed = allocator.play(_unpacked(self._first), live)
        seen: list[list[list[int]]] = []
        while completed and len(seen) < _MOST_REPEATS and (cache := allocator.free_sizes()) not in seen:
            seen.append(cache)
            for step in self._later:
                live.update({old: live.pop(new) for new, old in self._successors.items()})
                if not (completed := allocator.play(_unpacked(step), live)):
                    break
        known.append(
            Replay(completed, allocator.peak_allocated, allocator.peak_reserved, allocator.least_refused)
        )
        return known[-1]


def _packed(events: Iterable[Event]) -> np.ndarray:
    """An estimate keeps its history, which as tuples would take several times the memory."""
    return np.fromiter(chain.from_iterable(events), np.int64).reshape(-1, 3)


def _unpacked(events: np.ndarray) -> Iterable[Event]:
    return zip(*events.T.tolist(), strict=True)
