"""What one call of a module does, with nothing that depends on its place, so that like blocks are equal.

Storages are known by their number in `Outline.storages`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ckconf.runtime.ops import OpFacts


class Storage(NamedTuple):
    nbytes: int
    # A weight is held anyway, as buffers and the batch are. What is private dies within the call unless it
    # is saved, and what is exported outlives it.
    scope: Literal["weight", "imported", "private", "exported"]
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
    workspace: int
    seconds: float


class Save(NamedTuple):
    storage: int
    module: str


class Part(NamedTuple):
    """A call of a submodule that could be a region inside this one."""

    name: str
    events: range
    arguments: tuple[int, ...]


class Moment(NamedTuple):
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
    backward: tuple[Moment, ...]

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
