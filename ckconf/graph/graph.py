"""One call of a module as data: its ops and saved tensors in order, over numbered storages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ckconf.graph.ops import OpFacts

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
    """An op that makes or changes a storage. Views are left out."""

    facts: OpFacts
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    makes: tuple[int, ...] = ()
    elements: int = 0  # of its first result
    writes_part: bool = False  # of a storage, and leaves the rest as it was
    has_shortcut: bool = False  # a batch norm that can be repeated from the statistics that it found
    # The rest is known to a trace, and not to a running step.
    module: str = ""  # relative to the called one
    workspace: int = 0
    seconds: float = 0.0
    replay_seconds: float = 0.0

    @property
    def name(self) -> str:
        return self.facts.name


class Save(NamedTuple):
    """Autograd saves a tensor in this storage."""

    storage: int
    module: str


@dataclass(frozen=True, eq=False)
class Graph:
    events: tuple[Op | Save, ...]
    storages: tuple[Storage, ...]
    arguments: tuple[int, ...]
    results: tuple[int, ...]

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
