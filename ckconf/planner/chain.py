"""Cuts a recording into a chain of stages: the module calls that a policy can treat one by one."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import nn

from ckconf.graph.graph import Op, Save, Scope, Storage
from ckconf.memory.tracing.ledger import Allocation
from ckconf.planner.outline import BackwardSpan, Outline, OutlinePart
from ckconf.planner.recording import ModuleCall, RecordedOp, RecordedSave, Recording

# A module that is no block and saves more than this share of all activations is taken child by child.
_LARGEST_SHARE = 1 / 3


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    module: nn.Module
    path: str
    is_block: bool
    outline: Outline
    allocations: list[Allocation]  # for each of the outline's storages
    forward: int  # the numbers of its two segments
    backward: int

    @property
    def kind(self) -> tuple[type, int]:
        """Its class and the size of its output, which the repeated blocks of a stack have in common."""
        return type(self.module), sum(self.outline.storages[each].nbytes for each in self.outline.results[:1])


@dataclass(frozen=True, kw_only=True)
class Chain:
    """The step's time is cut into segments: each stage's forward, its backward, and what lies between.

    Backward runs in the reverse order of forward, so whatever a stage holds is held through all later stages.
    """

    stages: list[Stage]
    floor: np.ndarray  # each segment's peak if the stages held nothing
    free_from: dict[Allocation, int]  # for what stages share: the first segment in which only they hold it
    users: dict[Allocation, list[int]]  # the stages that make, take or read each of those
    seconds: float
    resident_bytes: int
    plain_peak_bytes: int


def find_chain(recording: Recording, blocks: Collection[nn.Module], *, compiles: bool = False) -> Chain:
    return _ChainBuilder(recording, blocks, compiles).chain()


class _ChainBuilder:
    def __init__(self, recording: Recording, blocks: Collection[nn.Module], compiles: bool) -> None:
        self._recording, self._blocks, self._compiles = recording, blocks, compiles
        self._start, self._stop = recording.start, recording.start + len(recording.levels)
        self._backward = sorted(recording.backward)
        self._outlines: dict[tuple[object, ...], Outline] = {}
        self._all_saved = self._saved_bytes(range(len(recording.events)))
        self._spans = self._stage_calls()
        self._deaths = self._deaths_if_held(but={place for call in self._spans for place in call.events})
        self._cuts = self._segment_starts()
        self._levels, self._between = self._levels_without_stages()

    def chain(self) -> Chain:
        stages = [self._stage(call, backward) for call, backward in self._spans.items()]
        users = defaultdict(list)
        for number, stage in enumerate(stages):
            for allocation, storage in zip(stage.allocations, stage.outline.storages, strict=True):
                if storage.scope in ("imported", "exported"):
                    users[allocation].append(number)
        return Chain(
            stages=stages,
            floor=np.maximum.reduceat(self._levels, np.array(self._cuts) - self._start),
            free_from={each: bisect_left(self._cuts, self._death(each)) for each in users},
            users=dict(users),
            seconds=self._recording.seconds,
            resident_bytes=self._recording.resident_bytes,
            plain_peak_bytes=int(self._levels_until(self._deaths_if_held(but=())).max()),
        )

    # Which calls are stages

    def _stage_calls(self) -> dict[ModuleCall, range]:
        """The calls that become stages, each with the ticks of its backward."""
        calls = list(self._outermost(self._recording.calls))
        unfit = {below.module for call in calls for below in _descendants(call)}
        spans: dict[ModuleCall, range] = {}
        ceiling = self._stop
        for call in calls:
            backward = self._backward_of(call)
            if call.ticks and backward and backward.stop <= ceiling:
                spans[call], ceiling = backward, backward.start
            elif backward:  # out of turn, as in a second-order backward
                unfit.add(call.module)
        return {call: span for call, span in spans.items() if call.module not in unfit}

    def _outermost(self, calls: list[ModuleCall]) -> Iterator[ModuleCall]:
        for call in calls:
            is_divided = call.module not in self._blocks and (
                any(below.module in self._blocks for below in _descendants(call))
                or (
                    len(call.children) > 1
                    and self._saved_bytes(call.events) > _LARGEST_SHARE * self._all_saved
                )
            )
            if is_divided or not (call.path or call.module in self._blocks):
                yield from self._outermost(call.children)
            else:
                yield call

    def _saved_bytes(self, places: range) -> int:
        events = self._recording.events[places.start : places.stop]
        saved = {event.allocation for event in events if isinstance(event, RecordedSave)}
        return sum(each.nbytes for each in saved if not self._is_weight(each))

    def _is_weight(self, allocation: Allocation) -> bool:
        """Whether no policy can change its lifetime, as with a weight, even one that FSDP gathers."""
        return allocation.born < self._start or allocation.kind == "parameters" or not allocation.nbytes

    def _backward_of(self, call: ModuleCall) -> range:
        first, stop = (bisect_left(self._backward, (node,)) for node in (call.nodes.start, call.nodes.stop))
        ticks = [tick for _, tick in self._backward[first:stop]]
        return range(min(ticks), max(ticks) + 1) if ticks else range(0)

    # What is held whatever the policy

    def _deaths_if_held(self, *, but: Collection[int]) -> dict[Allocation, int]:
        """When each saved storage is freed, if autograd holds all saves except the events in `but`."""
        deaths: dict[Allocation, int] = {}
        for place, event in enumerate(self._recording.events):
            if isinstance(event, RecordedSave) and place not in but and event.allocation.kind != "parameters":
                allocation = event.allocation
                deaths[allocation] = max(deaths.get(allocation, allocation.died), event.stand_in.died)
        return deaths

    def _death(self, allocation: Allocation) -> int:
        return min(self._deaths.get(allocation, allocation.died), self._stop)

    def _segment_starts(self) -> list[int]:
        """The ticks at which segments begin. A shared storage freed within a stage is moved to its end."""
        spans = sorted((span for pair in self._spans.items() for span in (pair[0].ticks, pair[1])), key=min)
        starts = [span.start for span in spans]
        cuts = {self._start, *starts, *(span.stop for span in spans)}
        for call in self._spans:
            for allocation in self._allocations_of(call):
                if self._scope(allocation, call) in ("imported", "exported"):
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

    def _levels_without_stages(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes in use during each op, and just before it, if the stages saved nothing."""
        levels = self._levels_until(self._deaths)
        between = levels.copy()
        for allocation in self._recording.allocations:
            if self._start <= allocation.born < min(allocation.died, self._stop):
                between[allocation.born - self._start] -= allocation.nbytes
        return levels, between

    # One stage

    def _events_of(self, call: ModuleCall) -> dict[int, RecordedOp | RecordedSave]:
        events = ((place, self._recording.events[place]) for place in call.events)
        return {place: e for place, e in events if isinstance(e, RecordedSave) or not e.facts.ignorable}

    def _allocations_of(self, call: ModuleCall) -> list[Allocation]:
        met = list(call.arguments)
        for event in self._events_of(call).values():
            met += [event.allocation] if isinstance(event, RecordedSave) else event.reads + event.makes
        return list(dict.fromkeys(met))

    def _scope(self, allocation: Allocation, call: ModuleCall) -> Scope:
        if self._is_weight(allocation):
            return "weight"
        if allocation.born < call.ticks.start:
            return "imported"
        is_private = self._death(allocation) <= call.ticks.stop and allocation not in call.results
        return "private" if is_private else "exported"

    def _stage(self, call: ModuleCall, backward: range) -> Stage:
        events, allocations = self._events_of(call), self._allocations_of(call)
        numbers = {allocation: number for number, allocation in enumerate(allocations)}
        # A save takes no time: it has the tick of the op that follows.
        ticks = [call.ticks.stop]
        for event in reversed(events.values()):
            ticks.append(event.tick if isinstance(event, RecordedOp) else ticks[-1])
        ticks.reverse()
        after_ops = [
            (event.tick + 1, place + 1)
            for place, event in enumerate(events.values())
            if isinstance(event, RecordedOp)
        ]

        def numbered(some: list[Allocation]) -> tuple[int, ...]:
            return tuple(numbers[each] for each in some if each in numbers)

        def relative(path: str) -> str:
            prefix = f"{call.path}." if call.path else ""
            return path.removeprefix(prefix) if path.startswith(prefix) and path[0] != "(" else ""

        def storage(allocation: Allocation) -> Storage:
            scope, death = self._scope(allocation, call), self._death(allocation)
            if scope == "private":
                last_op = max(bisect_left(after_ops, (death + 1,)) - 1, 0)
                return Storage(allocation.nbytes, "private", after_ops[last_op][1])
            return Storage(allocation.nbytes, scope, lingers=death > backward.start)

        def outlined(event: RecordedOp | RecordedSave) -> Op | Save:
            if isinstance(event, RecordedSave):
                return Save(numbers[event.allocation], relative(event.module))
            return Op(
                facts=event.facts,
                module=relative(event.module),
                reads=numbered(event.reads),
                writes=numbered(event.writes),
                makes=numbered(event.makes),
                elements=event.elements,
                workspace=event.workspace,
                seconds=event.seconds,
                has_shortcut=event.shortcut_seconds is not None,
                replay_seconds=event.shortcut_seconds or event.seconds,
            )

        def part(child: ModuleCall) -> OutlinePart:
            places = list(events)
            span = range(bisect_left(places, child.events.start), bisect_left(places, child.events.stop))
            return OutlinePart(relative(child.path), span, numbered(child.arguments))

        forward = self._levels[call.ticks.start - self._start : call.ticks.stop - self._start]
        # What dies as the call ends is already in its last op's level, and adds nothing to its peak.
        from_there_on = np.maximum.accumulate([0, *forward[::-1]])[::-1] - forward.max()
        fields = (
            tuple(map(outlined, events.values())),
            tuple(map(storage, allocations)),
            numbered(call.arguments),
            numbered(call.results),
            len(call.events) - len(events),
            tuple(part(child) for child in _composite_children(call) if relative(child.path)),
            tuple(int(from_there_on[tick - call.ticks.start]) for tick in ticks),
            self._backward_spans(list(events.values()), backward),
            self._compiles and call.module in self._blocks,
        )
        return Stage(
            module=call.module,
            path=call.path,
            is_block=call.module in self._blocks,
            outline=self._outlines.setdefault(fields, Outline(*fields)),
            allocations=allocations,
            forward=bisect_left(self._cuts, call.ticks.start),
            backward=bisect_left(self._cuts, backward.start),
        )

    def _backward_spans(
        self, events: list[RecordedOp | RecordedSave], backward: range
    ) -> tuple[BackwardSpan, ...]:
        released, unpacked = defaultdict(list), defaultdict(list)
        for place, event in enumerate(events):
            if isinstance(event, RecordedSave) and not self._is_weight(event.allocation):
                earliest = backward.start
                if event.unpacked is not None and event.unpacked in backward:
                    unpacked[event.unpacked].append(place)
                    earliest = event.unpacked + 1
                released[max(event.stand_in.died, earliest)].append(place)
        ticks = sorted({backward.start, *unpacked, *(tick for tick in released if tick in backward)})
        levels = self._levels[backward.start - self._start : backward.stop - self._start]
        top = levels.max()
        return tuple(
            BackwardSpan(
                tuple(released[tick]),
                tuple(unpacked[tick]),
                int(self._between[tick - self._start] - top),
                int(levels[tick - backward.start : following - backward.start].max() - top),
            )
            for tick, following in pairwise([*ticks, backward.stop])
        )


def _descendants(call: ModuleCall) -> Iterator[ModuleCall]:
    for child in call.children:
        yield child
        yield from _descendants(child)


def _composite_children(call: ModuleCall) -> list[ModuleCall]:
    """The children with layers of their own, such as attention and an MLP."""
    children = call.children
    while len(children) == 1 and children[0].children:
        children = children[0].children
    calls = Counter(below.module for below in _descendants(call))
    once = (child for child in children if calls[child.module] == 1)
    # Some attention modules pass their layers' weights to a function, and so call no child.
    return [child for child in once if len(child.children) != 1 and list(child.module.children())]
