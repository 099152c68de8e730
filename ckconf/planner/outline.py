"""A call's graph with its levels of memory, and nothing that depends on its place: like blocks are equal."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckconf.graph.graph import Graph
from ckconf.graph.partition import partition


class OutlinePart(NamedTuple):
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
class Outline(Graph):
    views: int  # the ops left out of `events`, as they neither make nor change a storage
    parts: tuple[OutlinePart, ...]
    forward_levels: tuple[int, ...]  # the highest from each event on, less the highest of all
    backward: tuple[BackwardSpan, ...]
    is_compiled: bool = False

    @cached_property
    def statistics(self) -> frozenset[int]:
        """The small results that a selective region always holds."""
        return frozenset(partition(self, kept=()).statistics)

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
