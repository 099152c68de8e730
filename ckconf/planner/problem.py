"""The choice that a plan makes, as numbers: cover the chain with moves, within a peak, in the least time."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ckconf.planner.treatment import Treatment


@dataclass(frozen=True, eq=False)
class Claim:
    """What is paid for once, however many moves want it: a tensor that links share, or a rule."""

    nbytes: int = 0
    segments: range = range(0)
    seconds: float = 0.0
    implies: "Claim | None" = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Move:
    """Treatments that stand or fall together: one link's, a group's, or all calls of one module."""

    treatments: dict[int, Treatment]  # by the link's number
    load: np.ndarray  # the bytes that it adds to each segment's peak
    claims: tuple[Claim, ...]
    seconds: float
    likeness: Hashable  # moves that are alike in this can trade places
    held_by_link: float  # the bytes that it holds, for each of its links


Plan = Sequence[Move]


@dataclass(frozen=True)
class Problem:
    floor: np.ndarray
    links: int
    moves: list[Move]

    def peak(self, plan: Plan) -> int:
        levels = self.floor + sum(move.load for move in plan)
        for claim in claims_of(plan):
            levels[claim.segments.start : claim.segments.stop] += claim.nbytes
        return int(levels.max())

    def seconds(self, plan: Plan) -> float:
        return sum(move.seconds for move in plan) + sum(claim.seconds for claim in claims_of(plan))


def claims_of(moves: Iterable[Move]) -> list[Claim]:
    found: dict[Claim, None] = {}
    for move in moves:
        for first in move.claims:
            claim: Claim | None = first
            while claim is not None and claim not in found:
                found[claim], claim = None, claim.implies
    return list(found)
