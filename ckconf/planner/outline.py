"""What one call of a module does, with nothing that depends on its place, so that like blocks are equal.

Storages are known by their number in `Outline.storages`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ckconf.graph.ops import STATISTIC_RATIO, OpFacts
from ckconf.runtime.modes.selective.tape import FEW_BYTES

# A weight is held anyway, as buffers and the batch are. What is private dies within the call unless it is
# saved, and what is exported outlives it.
Scope = Literal["weight", "imported", "private", "exported"]


class Storage(NamedTuple):
    nbytes: int
    scope: Scope
    died: int = 0  # for a private one, the place among the events by which nothing but autograd holds it
    lingers: bool = False  # held anyway until the call's backward

    @property
    def is_made_here(self) -> bool:
        return self.scope in ("private", "exported")


class Op(NamedTuple):
    name: str
    facts: OpFacts
    module: str  # relative to the called one
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    makes: tuple[int, ...]
    elements: int  # of its first result
    workspace: int
    seconds: float
    shortcut_seconds: float | None


class Save(NamedTuple):
    storage: int
    module: str


class Part(NamedTuple):
    """A call of a submodule that could be a region inside this one."""

    name: str
    events: range
    arguments: tuple[int, ...]


class BackwardSpan(NamedTuple):
    """A stretch of backward that begins as saves are released and unpacked, each known by its event.

    The levels are of all that the saves do not account for, less the highest such level in this backward.
    """

    released: tuple[int, ...]
    unpacked: tuple[int, ...]
    level_before: int  # between two ops, which is when recomputation happens
    highest_level: int


@dataclass(frozen=True, eq=False)
class Outline:
    events: tuple[Op | Save, ...]
    views: int  # the ops left out of `events`, as they neither make nor change a storage
    storages: tuple[Storage, ...]
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    parts: tuple[Part, ...]
    forward_levels: tuple[int, ...]  # the highest from each event on, less the highest of all
    backward: tuple[BackwardSpan, ...]

    @cached_property
    def ops(self) -> dict[int, Op]:
        return {place: event for place, event in enumerate(self.events) if isinstance(event, Op)}

    @cached_property
    def saves(self) -> dict[int, Save]:
        """Those of activations."""
        return {
            place: event
            for place, event in enumerate(self.events)
            if isinstance(event, Save) and self.storages[event.storage].scope != "weight"
        }

    @cached_property
    def statistics(self) -> frozenset[int]:
        """The small results that a selective region always holds: see `runtime/modes/selective/tape.py`."""
        found: set[int] = set()
        first = self.storages[self.arguments[0]].nbytes if self.arguments else 0
        for op in self.ops.values():
            sizes = [self.storages[each].nbytes for each in op.makes]
            if op.shortcut_seconds is not None:
                found.update(op.makes[1:])
            elif len(sizes) > 1:
                found.update(n for n in op.makes if self.storages[n].nbytes * STATISTIC_RATIO <= sizes[0])
            elif sizes and op.facts.is_factory:
                found.update(op.makes if sizes[0] <= min(FEW_BYTES, first // STATISTIC_RATIO) else ())
            elif sizes and op.reads and (op.facts.reduces or op.reads[0] in found):
                ratio = 1 if op.reads[0] in found else STATISTIC_RATIO
                found.update(op.makes if sizes[0] * ratio <= self.storages[op.reads[0]].nbytes else ())
        return frozenset(found)

    @cached_property
    def seconds(self) -> float:
        """Of the forward."""
        return sum(op.seconds for op in self.ops.values())

    @cached_property
    def saved_bytes(self) -> int:
        saved = {save.storage for save in self.saves.values()}
        return sum(self.storages[each].nbytes for each in saved if self.storages[each].is_made_here)

    @cached_property
    def writes_to_imports(self) -> bool:
        written = (each for op in self.ops.values() for each in op.writes)
        return any(self.storages[each].scope == "imported" for each in written)
