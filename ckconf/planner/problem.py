"""The optimisation problem: cover the chain with options, within a peak, in the least time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ckconf.planner.strategy import Strategy


@dataclass(frozen=True, eq=False)
class SharedCost:
    """What is paid for once, however many options claim it: a tensor that stages share, or a rule."""

    nbytes: int = 0
    start: int = 0  # the first segment in which a claim makes a difference
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Option:
    """Strategies that stand or fall together: one stage's, a group's, or all calls of one module."""

    strategies: dict[int, Strategy]  # by the stage's number
    load: dict[int, int]  # the bytes that it adds to the segments' peaks, as the change at each
    claims: dict[SharedCost, int]  # each with the segment up to which it is held, which is above its start
    seconds: float
    signature: Hashable  # options that are alike in this can trade places
    held_by_stage: float  # the bytes that it holds, for each of its stages


Plan = Sequence[Option]


@dataclass(frozen=True)
class Problem:
    floor: np.ndarray
    turn: int  # a segment through which everything is held, as forward turns into backward
    options: list[Option]

    def peak(self, plan: Plan) -> int:
        changes = np.zeros(len(self.floor) + 1, np.int64)
        for segment, change in load_of(plan).items():
            changes[segment] = change
        levels = self.floor + changes.cumsum()[:-1]
        for shared, stop in claims_of(plan).items():
            levels[shared.start : stop] += shared.nbytes
        return int(levels.max())

    def seconds(self, plan: Plan) -> float:
        return sum(option.seconds for option in plan) + sum(shared.seconds for shared in claims_of(plan))


def load_of(options: Plan) -> dict[int, int]:
    load: dict[int, int] = {}
    for option in options:
        for segment, change in option.load.items():
            load[segment] = load.get(segment, 0) + change
    return load


def claims_of(options: Plan) -> dict[SharedCost, int]:
    claims: dict[SharedCost, int] = {}
    for option in options:
        for shared, stop in option.claims.items():
            claims[shared] = max(stop, claims.get(shared, 0))
    return claims
