"""The choice that a plan makes, as numbers: cover the chain with moves, within a peak, in the least time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ckconf.planner.treatment import Treatment


@dataclass(frozen=True, eq=False)
class Shared:
    """What is paid for once, however many moves claim it: a tensor that links share, or a rule."""

    nbytes: int = 0
    start: int = 0  # the first segment in which a claim makes a difference
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Move:
    """Treatments that stand or fall together: one link's, a group's, or all calls of one module."""

    treatments: dict[int, Treatment]  # by the link's number
    load: dict[int, int]  # the bytes that it adds to the segments' peaks, as the change at each
    claims: dict[Shared, int]  # each with the segment up to which it is held, which is above its start
    seconds: float
    likeness: Hashable  # moves that are alike in this can trade places
    held_by_link: float  # the bytes that it holds, for each of its links


Plan = Sequence[Move]


@dataclass(frozen=True)
class Problem:
    floor: np.ndarray
    turn: int  # a segment through which everything is held, as forward turns into backward
    moves: list[Move]

    def peak(self, plan: Plan) -> int:
        changes = np.zeros(len(self.floor) + 1, np.int64)
        for segment, change in load_of(plan).items():
            changes[segment] = change
        levels = self.floor + changes.cumsum()[:-1]
        for shared, stop in claims_of(plan).items():
            levels[shared.start : stop] += shared.nbytes
        return int(levels.max())

    def seconds(self, plan: Plan) -> float:
        return sum(move.seconds for move in plan) + sum(shared.seconds for shared in claims_of(plan))


def load_of(moves: Plan) -> dict[int, int]:
    load: dict[int, int] = {}
    for move in moves:
        for segment, change in move.load.items():
            load[segment] = load.get(segment, 0) + change
    return load


def claims_of(moves: Plan) -> dict[Shared, int]:
    claims: dict[Shared, int] = {}
    for move in moves:
        for shared, stop in move.claims.items():
            claims[shared] = max(stop, claims.get(shared, 0))
    return claims
