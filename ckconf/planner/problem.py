"""The optimisation problem: cover the chain with options, within a peak, in the least time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ckconf.planner.strategy import Strategy


@dataclass(frozen=True, eq=False)
class SharedCost:
    """A cost that is paid once, however many options claim it: a tensor that stages share, or a rule."""

    nbytes: int = 0
    start: int = 0  # the first segment in which the bytes count
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Option:
    """Strategies that are chosen together: for one stage, for a run, or for all calls of one module."""

    strategies: dict[int, Strategy]  # by the stage's number
    load: dict[int, int]  # the bytes that it adds to the peaks, as the change at each segment
    claims: dict[SharedCost, int]  # each with the segment before which it is released
    seconds: float
    held_by_stage: float  # bytes, as the mean over its stages

    @property
    def first(self) -> int:
        return min(self.strategies)


Plan = Sequence[Option]


@dataclass(frozen=True)
class Problem:
    floor: np.ndarray  # as in `Chain`
    turn: int  # the first stage segment of backward, in which all that forward saved is still held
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
    load = Counter[int]()
    for option in options:
        load.update(option.load)
    return dict(load)


def claims_of(options: Plan) -> dict[SharedCost, int]:
    claims: dict[SharedCost, int] = {}
    for option in options:
        for shared, stop in option.claims.items():
            claims[shared] = max(stop, claims.get(shared, 0))
    return claims
