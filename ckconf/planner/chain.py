"""Cuts a recording into a chain: the module calls that a policy can treat one by one."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import nn

from ckconf.memory.tracing.ledger import Allocation
from ckconf.planner.outline import Moment, Op, Outline, Part, Save, Scope, Storage
from ckconf.planner.recording import Ran, Recording, Saved, Visit

# A module that is no block and saves more than this share of all activations is taken child by child.
_LARGEST_SHARE = 1 / 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Link:
    module: nn.Module
    path: str
    is_block: bool
    outline: Outline
    allocations: list[Allocation]  # for each of the outline's storages
    forward: int  # the numbers of its two segments
    backward: int


@dataclass(frozen=True, kw_only=True)
class Chain:
    """The step's time is cut into segments: each link's forward, its backward, and what lies between.

    Backward runs in the reverse order of forward, so whatever a link holds is held through all later links.
    """

    links: list[Link]
    floor: np.ndarray  # each segment's peak if the links held nothing
    free_from: dict[Allocation, int]  # for what links share: the first segment in which only they hold it
    users: dict[Allocation, list[int]]  # the links that make, take or read each of those
    seconds: float
    resident_bytes: int
    plain_peak_bytes: int


def find_chain(recording: Recording, blocks: Collection[nn.Module]) -> Chain:
    return _Cutter(recording, blocks).chain()


class _Cutter:
    def __init__(self, recording: Recording, blocks: Collection[nn.Module]) -> None:
        self._recording, self._blocks = recording, blocks
        self._start, self._stop = recording.start, recording.start + len(recording.levels)
        self._backward = sorted(recording.backward)
        self._outlines: dict[tuple[object, ...], Outline] = {}
        self._all_saved = self._saved_bytes(range(len(recording.events)))
        self._spans = self._linked_visits()
        self._deaths = self._deaths_if_held(but={place for visit in self._spans for place in visit.events})
        self._cuts = self._segment_starts()
        self._levels, self._between = self._levels_without_links()

    def chain(self) -> Chain:
        links = [self._link(visit, backward) for visit, backward in self._spans.items()]
        users = defaultdict(list)
        for number, link in enumerate(links):
            for allocation, storage in zip(link.allocations, link.outline.storages, strict=True):
                if storage.scope in ("imported", "exported"):
                    users[allocation].append(number)
        return Chain(
            links=links,
            floor=np.maximum.reduceat(self._levels, np.array(self._cuts) - self._start),
            free_from={each: bisect_left(self._cuts, self._death(each)) for each in users},
            users=dict(users),
            seconds=self._recording.seconds,
            resident_bytes=self._recording.resident_bytes,
            plain_peak_bytes=int(self._levels_until(self._deaths_if_held(but=())).max()),
        )

    # Which calls are links

    def _linked_visits(self) -> dict[Visit, range]:
        """Each with the ticks of its backward."""
        visits = list(self._outermost(self._recording.visits))
        unfit = {below.module for visit in visits for below in _descendants(visit)}
        spans: dict[Visit, range] = {}
        ceiling = self._stop
        for visit in visits:
            backward = self._backward_of(visit)
            if visit.ticks and backward and backward.stop <= ceiling:
                spans[visit], ceiling = backward, backward.start
            elif backward:  # out of turn, as in a second-order backward
                unfit.add(visit.module)
        return {visit: span for visit, span in spans.items() if visit.module not in unfit}

    def _outermost(self, visits: list[Visit]) -> Iterator[Visit]:
        for visit in visits:
            is_divided = visit.module not in self._blocks and (
                any(below.module in self._blocks for below in _descendants(visit))
                or (
                    len(visit.children) > 1
                    and self._saved_bytes(visit.events) > _LARGEST_SHARE * self._all_saved
                )
            )
            if is_divided or not (visit.path or visit.module in self._blocks):
                yield from self._outermost(visit.children)
            else:
                yield visit

    def _saved_bytes(self, places: range) -> int:
        events = self._recording.events[places.start : places.stop]
        saved = {event.allocation for event in events if isinstance(event, Saved)}
        return sum(each.nbytes for each in saved if not self._is_weight(each))

    def _is_weight(self, allocation: Allocation) -> bool:
        """Or else no policy's concern. FSDP gathers and frees a weight whether or not autograd saves it."""
        return allocation.born < self._start or allocation.kind == "parameters" or not allocation.nbytes

    def _backward_of(self, visit: Visit) -> range:
        first, stop = (bisect_left(self._backward, (node,)) for node in (visit.nodes.start, visit.nodes.stop))
        ticks = [tick for _, tick in self._backward[first:stop]]
        return range(min(ticks), max(ticks) + 1) if ticks else range(0)

    # What is held whatever the policy

    def _deaths_if_held(self, *, but: Collection[int]) -> dict[Allocation, int]:
        """For the storages that are saved, leaving out the saves at those places among the events."""
        deaths: dict[Allocation, int] = {}
        for place, event in enumerate(self._recording.events):
            if isinstance(event, Saved) and place not in but and event.allocation.kind != "parameters":
                allocation = event.allocation
                deaths[allocation] = max(deaths.get(allocation, allocation.died), event.stand_in.died)
        return deaths

    def _death(self, allocation: Allocation) -> int:
        return min(self._deaths.get(allocation, allocation.died), self._stop)

    def _segment_starts(self) -> list[int]:
        """What links share dies at a cut. If that would cut a link in two, it dies at the link's end."""
        spans = sorted((span for pair in self._spans.items() for span in (pair[0].ticks, pair[1])), key=min)
        starts = [span.start for span in spans]
        cuts = {self._start, *starts, *(span.stop for span in spans)}
        for visit in self._spans:
            for allocation in self._allocations_of(visit):
                if self._scope(allocation, visit) in ("imported", "exported"):
                    death = self._death(allocation)
                    around = spans[bisect_left(starts, death) - 1]
                    self._deaths[allocation] = death = around.stop if death in around[1:] else death
                    cuts.add(death)
        return sorted(cuts - {self._stop})

    def _levels_until(self, deaths: dict[Allocation, int]) -> np.ndarray:
        """The levels if these storages lived on until those ticks."""
        levels = self._recording.levels.copy()
        for allocation, death in deaths.items():
            levels[allocation.died - self._start : death - self._start] += allocation.nbytes
        return levels

    def _levels_without_links(self) -> tuple[np.ndarray, np.ndarray]:
        """During each op, and just before it."""
        levels = self._levels_until(self._deaths)
        between = levels.copy()
        for allocation in self._recording.allocations:
            if self._start <= allocation.born < min(allocation.died, self._stop):
                between[allocation.born - self._start] -= allocation.nbytes
        return levels, between

    # One link

    def _events_of(self, visit: Visit) -> dict[int, Ran | Saved]:
        events = ((place, self._recording.events[place]) for place in visit.events)
        return {place: e for place, e in events if isinstance(e, Saved) or not e.facts.ignorable}

    def _allocations_of(self, visit: Visit) -> list[Allocation]:
        met = list(visit.arguments)
        for event in self._events_of(visit).values():
            met += [event.allocation] if isinstance(event, Saved) else event.reads + event.makes
        return list(dict.fromkeys(met))

    def _scope(self, allocation: Allocation, visit: Visit) -> Scope:
        if self._is_weight(allocation):
            return "weight"
        if allocation.born < visit.ticks.start:
            return "imported"
        is_private = self._death(allocation) <= visit.ticks.stop and allocation not in visit.results
        return "private" if is_private else "exported"

    def _link(self, visit: Visit, backward: range) -> Link:
        events, allocations = self._events_of(visit), self._allocations_of(visit)
        numbers = {allocation: number for number, allocation in enumerate(allocations)}
        # A save takes no time: it has the tick of the op that follows.
        ticks = [visit.ticks.stop]
        for event in reversed(events.values()):
            ticks.append(event.tick if isinstance(event, Ran) else ticks[-1])
        ticks.reverse()
        after_ops = [
            (event.tick + 1, place + 1)
            for place, event in enumerate(events.values())
            if isinstance(event, Ran)
        ]

        def numbered(some: list[Allocation]) -> tuple[int, ...]:
            return tuple(numbers[each] for each in some if each in numbers)

        def relative(path: str) -> str:
            prefix = f"{visit.path}." if visit.path else ""
            return path.removeprefix(prefix) if path.startswith(prefix) and path[0] != "(" else ""

        def storage(allocation: Allocation) -> Storage:
            scope, death = self._scope(allocation, visit), self._death(allocation)
            if scope == "private":
                last_op = max(bisect_left(after_ops, (death + 1,)) - 1, 0)
                return Storage(allocation.nbytes, "private", after_ops[last_op][1])
            return Storage(allocation.nbytes, scope, lingers=death > backward.start)

        def outlined(event: Ran | Saved) -> Op | Save:
            if isinstance(event, Saved):
                return Save(numbers[event.allocation], relative(event.module))
            return Op(
                name=event.name,
                facts=event.facts,
                module=relative(event.module),
                reads=numbered(event.reads),
                writes=numbered(event.writes),
                makes=numbered(event.makes),
                elements=event.elements,
                workspace=event.workspace,
                seconds=event.seconds,
                shortcut_seconds=event.shortcut_seconds,
            )

        def part(child: Visit) -> Part:
            places = list(events)
            span = range(bisect_left(places, child.events.start), bisect_left(places, child.events.stop))
            return Part(relative(child.path), span, numbered(child.arguments))

        forward = self._levels[visit.ticks.start - self._start : visit.ticks.stop - self._start]
        from_there_on = np.maximum.accumulate(forward[::-1])[::-1] - forward.max()
        fields = (
            tuple(map(outlined, events.values())),
            len(visit.events) - len(events),
            tuple(map(storage, allocations)),
            numbered(visit.arguments),
            numbered(visit.results),
            tuple(part(child) for child in _composite_children(visit) if relative(child.path)),
            tuple(int(from_there_on[min(tick - visit.ticks.start, len(forward) - 1)]) for tick in ticks),
            self._moments(list(events.values()), backward),
        )
        return Link(
            module=visit.module,
            path=visit.path,
            is_block=visit.module in self._blocks,
            outline=self._outlines.setdefault(fields, Outline(*fields)),
            allocations=allocations,
            forward=bisect_left(self._cuts, visit.ticks.start),
            backward=bisect_left(self._cuts, backward.start),
        )

    def _moments(self, events: list[Ran | Saved], backward: range) -> tuple[Moment, ...]:
        released, unpacked = defaultdict(list), defaultdict(list)
        for place, event in enumerate(events):
            if isinstance(event, Saved) and not self._is_weight(event.allocation):
                earliest = backward.start
                if event.unpacked is not None and event.unpacked in backward:
                    unpacked[event.unpacked].append(place)
                    earliest = event.unpacked + 1
                released[max(event.stand_in.died, earliest)].append(place)
        ticks = sorted({backward.start, *unpacked, *(tick for tick in released if tick in backward)})
        levels = self._levels[backward.start - self._start : backward.stop - self._start]
        top = levels.max()
        return tuple(
            Moment(
                tuple(released[tick]),
                tuple(unpacked[tick]),
                int(self._between[tick - self._start] - top),
                int(levels[tick - backward.start : following - backward.start].max() - top),
            )
            for tick, following in pairwise([*ticks, backward.stop])
        )


def _descendants(visit: Visit) -> Iterator[Visit]:
    for child in visit.children:
        yield child
        yield from _descendants(child)


def _composite_children(visit: Visit) -> list[Visit]:
    """The children with layers of their own, such as attention and an MLP."""
    children = visit.children
    while len(children) == 1 and children[0].children:
        children = children[0].children
    calls = Counter(below.module for below in _descendants(visit))
    return [child for child in children if len(child.children) > 1 and calls[child.module] == 1]
