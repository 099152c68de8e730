"""The record of a trace: when each storage came and went, and what it was for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from ckconf.devices.cuda.allocator import Event
from ckconf.devices.cuda.history import History
from ckconf.devices.cuda.queue import Launch, Task
from ckconf.devices.requests import Request

Kind = Literal[
    "parameters",
    "buffers",
    "batch",
    "optimizer state",
    "gradients",
    "activations",
    "recomputed activations",
    "temporaries",
    "workspace",
    "communication",
]

INDEPENDENT_OF_BATCH = ("parameters", "buffers", "optimizer state", "gradients", "communication")

NEVER = 2**62


@dataclass(slots=True, eq=False)
class Allocation:
    """Bytes on a device from the op numbered `born` up to, but not during, the op numbered `died`."""

    nbytes: int
    kind: Kind
    module: str  # where it was made, or whose it is
    born: int
    died: int = NEVER
    device: int = 0  # the index
    stream: int = 0
    is_fetched: bool = False  # it holds what an offload store has given back


class Mark(NamedTuple):
    """How far a ledger has got."""

    clock: int
    allocations: int
    order: int
    flops: int
    recomputed_flops: int
    tasks: int


class Span(NamedTuple):
    """What happened between two marks. `made` leaves out what was fetched from a store."""

    start: Mark
    stop: Mark
    made: list[Allocation]
    order: list[Allocation]


class Ledger:
    """Keeps two accounts: `allocations` by the clock of ops, and `order` as the allocator would be asked."""

    def __init__(self, granule: int = 1) -> None:
        self.granule = granule  # the allocator rounds each request up to a multiple of this
        self.clock = 0  # the number of the running op, or of the next one
        self.flops = self.recomputed_flops = 0
        self.allocations: list[Allocation] = []
        self.order: list[Allocation] = []  # each appears when it is allocated, and again when it is freed
        self.tasks: list[Task] = []  # what a GPU would be asked to do
        self._reused: dict[Allocation, Allocation] = {}  # results, with the operand that each overwrote
        self._checked: dict[int, set[Allocation]] = {}  # what each call would hold for its fingerprints
        self._freed_late: dict[Allocation, int] = {}  # each with its free's place in `order` in such a step
        self._libraries: dict[tuple[int, int, str], Allocation] = {}  # the workspace that each thread keeps
        self._followers: dict[Allocation, list[Allocation]] = {}

    def allocate(self, nbytes: int, kind: Kind, module: str, device: int = 0, stream: int = 0) -> Allocation:
        allocation = self._new(nbytes, kind, module, device, stream)
        self.allocations.append(allocation)
        self.order.append(allocation)
        return allocation

    def _new(self, nbytes: int, kind: Kind, module: str, device: int, stream: int) -> Allocation:
        nbytes = -(-nbytes // self.granule) * self.granule
        return Allocation(nbytes, kind, module, self.clock, NEVER, device, stream)

    def release(self, allocation: Allocation) -> None:
        if allocation.died == NEVER:
            allocation.died = self.clock
            self.order.append(allocation)
            for follower in self._followers.pop(allocation, ()):
                self.release(follower)

    def release_with(self, leader: Allocation, follower: Allocation) -> None:
        self._followers.setdefault(leader, []).append(follower)

    def mark(self) -> Mark:
        counts = len(self.allocations), len(self.order), self.flops, self.recomputed_flops, len(self.tasks)
        return Mark(self.clock, *counts)

    def span(self, start: Mark, stop: Mark) -> Span:
        new = self.allocations[start.allocations : stop.allocations]
        made = [each for each in new if each.nbytes and not each.is_fetched]
        return Span(start, stop, made, self.order[start.order : stop.order])

    def repeat(
        self, span: Span, copies: dict[Allocation, Allocation], path: str, new_path: str
    ) -> dict[Allocation, Allocation]:
        """Books a span again, for the module at `new_path`. Returns `copies` with those of what it made.

        Of what the span freed but did not make, only what has an entry in `copies` is freed.
        """
        shift, requested = self.clock - span.start.clock, set(span.order)

        def copy(each: Allocation) -> Allocation:
            module = new_path + each.module[len(path) :] if each.module.startswith(path) else each.module
            died = NEVER if each in requested else each.died + shift
            return Allocation(
                each.nbytes, each.kind, module, each.born + shift, died, each.device, each.stream
            )

        unseen = {each: copy(each) for each in span.made}
        self.allocations += unseen.values()
        copies, places = copies | unseen, []
        for each in span.order:
            places.append(len(self.order))
            if each.kind == "workspace":  # an op's own request, which only `order` has
                self.order.append(copies.get(each) or copies.setdefault(each, copy(each)))
            elif each in copies:
                self.order.append(copies[each])
                if unseen.pop(each, None) is None:
                    copies[each].died = each.died + shift
        places.append(len(self.order))
        for each in span.made:
            if each in self._reused and self._reused[each] in copies:
                self._reused[copies[each]] = copies[self._reused[each]]
            if span.start.order <= self._freed_late.get(each, -1) <= span.stop.order:
                self._freed_late[copies[each]] = places[self._freed_late[each] - span.start.order]
        self.clock += span.stop.clock - span.start.clock
        self.flops += span.stop.flops - span.start.flops
        self.recomputed_flops += span.stop.recomputed_flops - span.start.recomputed_flops
        # A region that offloads really runs, and books its own copies.
        self.tasks += [
            each for each in self.tasks[span.start.tasks : span.stop.tasks] if type(each) is Launch
        ]
        return copies

    def note_checked_save(self, call: int, allocation: Allocation | None) -> None:
        """A checked call frees a saved tensor only at its next save after the last use, or at its end."""
        held = self._checked.pop(call, set())
        dead = {each for each in held if each.died != NEVER}
        self._freed_late |= dict.fromkeys(dead, len(self.order))
        if allocation is not None:
            self._checked[call] = (held - dead) | {allocation}

    def allocate_briefly(self, nbytes: int, kind: Kind, module: str, device: int = 0) -> None:
        """Bytes that are held for one tick of the clock. They are not put in `order`."""
        allocation = self._new(nbytes, kind, module, device, 0)
        self.allocations.append(allocation)
        self.clock += 1
        allocation.died = self.clock

    def reorder(
        self,
        since: int,
        requests: Sequence[Request],
        results: list[Allocation | None],
        place: tuple[int, int, str],
    ) -> None:
        """Puts an op's own requests into `order`, where its results stand from `since` on.

        `place` is the device, the stream and the thread.
        """
        others = [each for each in self.order[since:] if each not in results]
        del self.order[since:]
        taken: dict[int, Allocation] = {}
        for position, (action, value) in enumerate(requests):
            if action == "take" or (action == "library" and place not in self._libraries):
                taken[position] = self._new(value, "workspace", "", *place[:2])
                if action == "library":
                    self._libraries[place] = taken[position]
            entry = (
                results[value] if action == "result" else taken.get(value if action == "free" else position)
            )
            if entry is not None:
                self.order.append(entry)
        self.order += others

    def overwrite(self, operand: Allocation, result: Allocation) -> None:
        """Says that the last op worked in place, though it was seen to make a result and drop its operand."""
        operand.died -= 1
        self._reused[result] = operand

    def live_at(self, tick: int, device: int) -> list[Allocation]:
        return [each for each in self.allocations if each.born <= tick < each.died and each.device == device]

    def levels(self, start: int, stop: int) -> dict[int, np.ndarray]:
        """For each device, the bytes held during each op from `start` to `stop`."""
        rows = [(a.born, a.died, a.nbytes, a.device) for a in self.allocations if a.nbytes]
        table = np.array(rows, np.int64).reshape(-1, 4)
        levels = {}
        for device in np.unique(table[:, 3]).tolist() or [0]:
            own = table[table[:, 3] == device]
            born, died = (own[:, column].clip(start, stop) - start for column in (0, 1))
            changes = np.zeros(stop - start + 1, np.int64)
            np.add.at(changes, born, own[:, 2])
            np.subtract.at(changes, died, own[:, 2])
            levels[device] = changes.cumsum()[:-1]
        return levels

    def history(self, device: int, first_step: int, last_step: int, end: int) -> History:
        """A device's requests up to `end`. All three bounds are positions in `order`.

        What was freed before the first step is left out: it stood in for a weight's shard or another batch.
        """
        loaded: dict[Allocation, None] = {}
        for allocation in self.order[:first_step]:
            if loaded.pop(allocation, True):
                loaded[allocation] = None
        keys: dict[Allocation, int] = {}
        overwritten = set(self._reused.values())

        def events(entries: Iterable[tuple[int, Allocation]]) -> list[tuple[float, Event]]:
            """Each with its position in a checked step."""
            found: list[tuple[float, Event]] = []
            for position, each in entries:
                if not each.nbytes or each.device != device or (each in keys and each in overwritten):
                    continue
                if each in keys:
                    found.append((self._freed_late.get(each, position + 0.5) - 0.5, (keys[each], 0, 0)))
                elif each in self._reused:
                    keys[each] = keys[self._reused[each]]
                else:
                    keys[each] = len(keys)
                    found.append((position, (keys[each], each.nbytes, each.stream)))
            return found

        def as_checked(found: list[tuple[float, Event]]) -> list[Event]:
            return [event for _, event in sorted(found, key=itemgetter(0))]

        start = events(
            chain(zip(repeat(-1), loaded), enumerate(self.order[first_step:last_step], first_step))
        )
        step = events(enumerate(self.order[last_step:end], last_step))
        libraries = set(self._libraries.values())
        fixed = [
            key
            for each, key in keys.items()
            if each.kind in INDEPENDENT_OF_BATCH or each.nbytes <= self.granule or each in libraries
        ]
        scratch = [key for each, key in keys.items() if each.kind == "workspace"]
        return History(as_checked(start), [event for _, event in step], as_checked(step), fixed, scratch)
