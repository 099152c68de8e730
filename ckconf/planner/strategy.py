"""What a rule can do to a stage, and which ops a `keep` entry covers there."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from ckconf.graph.keep import KeepFilter, KeptOps
from ckconf.planner.outline import Outline


class Entry(NamedTuple):
    """A `keep` entry for a family or one op, in one submodule or anywhere."""

    ops: str
    inside: str = ""


@dataclass(frozen=True)
class Strategy:
    mode: Literal["none", "full", "selective"] = "none"
    keep: frozenset[Entry] = frozenset()
    nested: bool = False  # the stage's parts are `full` regions too
    offload: Literal["none", "cpu", "disk"] = "none"
    group: int | None = None
    drop_output: bool = False


PLAIN = Strategy()


def kept_ops(outline: Outline, keep: Iterable[Entry]) -> frozenset[int]:
    """The places, among the outline's events, of the ops that do not run again."""
    return frozenset().union(*(_covered(outline, entry) for entry in keep))


@lru_cache(maxsize=4096)
def _covered(outline: Outline, entry: Entry) -> frozenset[int]:
    keep = KeepFilter([KeptOps(ops=frozenset({entry.ops}))], is_compiled=outline.is_compiled)
    prefix = f"{entry.inside}." if entry.inside else ""
    inside = ((place, op) for place, op in outline.ops.items() if f"{op.module}.".startswith(prefix))
    return frozenset(place for place, op in inside if keep.keeps(op.facts))
