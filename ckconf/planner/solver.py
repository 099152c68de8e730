"""A dynamic programme along the chain.

What the earlier links were given matters to the later ones through the bytes that they leave held. So at
each place it is enough to go on from the partial plans that no other beats on both bytes and cost.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckconf.planner.problem import Move, Plan, Problem, Shared, claims_of

# How many partial plans go on from one place. On a long chain they are fewer, to bound the work.
_MOST_PARTIAL_PLANS, _FEWEST_PARTIAL_PLANS = 400, 40
_MOST_WORK = 500_000_000  # levels added up in one solve
_RULES_OF_SLACK = 3  # a beaten partial plan may yet win, if it has paid for rules that it will use again


@dataclass(frozen=True)
class _Partials:
    """Plans for the chain up to one place, a row each."""

    changes: np.ndarray  # of the level, from each segment to the next
    stops: np.ndarray  # how far each shared thing is claimed
    seconds: np.ndarray
    plans: list[tuple[Move, ...]]


class _Extensions(NamedTuple):
    """Partial plans with one move more, as no more than it takes to rank them."""

    move: Move
    rows: np.ndarray
    cost: np.ndarray
    held: np.ndarray
    prepaid: np.ndarray  # the part of `held` that later moves may claim for free


class Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # A module that is called again has its place at its first call.
        firsts = sorted({min(move.treatments) for move in problem.moves})
        places = {link: place for place, link in enumerate(firsts)}
        self._starts = {move: places[min(move.treatments)] for move in problem.moves}
        self._ending_at: list[list[Move]] = [[] for _ in firsts]
        for move in problem.moves:
            self._ending_at[max(places.get(link, 0) for link in move.treatments)].append(move)
        self._columns = {shared: column for column, shared in enumerate(claims_of(problem.moves))}
        self._sizes = np.array([shared.nbytes for shared in self._columns], np.int64)
        self._last_claimed = np.zeros(len(self._columns), np.int64)
        for move, start in self._starts.items():
            columns = [self._columns[shared] for shared in move.claims]
            self._last_claimed[columns] = np.maximum(self._last_claimed[columns], start)
        affordable = _MOST_WORK // max(len(problem.moves) * len(problem.floor), 1)
        self._most = min(max(affordable, _FEWEST_PARTIAL_PLANS), _MOST_PARTIAL_PLANS)
        self._slack = _RULES_OF_SLACK * max((shared.seconds for shared in self._columns), default=0)

    def fastest(self, limit: float) -> Plan | None:
        """None if no plan is within `limit` bytes."""
        return self._solve(limit)

    def smallest(self) -> Plan:
        plan = self._solve(None)
        assert plan is not None
        return plan

    def _solve(self, limit: float | None) -> Plan | None:
        """The cost is time within a limit, and the peak without one."""
        changes = np.diff(self.problem.floor, prepend=0, append=0)[None]
        reached = {0: _Partials(changes, np.zeros((1, len(self._columns)), np.int32), np.zeros(1), [()])}
        for end, moves in enumerate(self._ending_at, 1):
            open_sizes = self._sizes * (self._last_claimed >= end)
            starts = {self._starts[move] for move in moves} & reached.keys()
            prepaid = {start: (reached[start].stops > 0) @ open_sizes for start in starts}
            found = [
                self._extensions(reached[start], move, limit, prepaid[start], open_sizes)
                for move in moves
                if (start := self._starts[move]) in starts
            ]
            if found := [each for each in found if len(each.rows)]:
                is_last = end == len(self._ending_at)
                slack = 0 if limit is None else self._slack
                chosen = _cheapest(found) if is_last else _promising(found, self._most, slack)
                reached[end] = _joined(
                    [self._extended(reached[self._starts[move]], rows, move) for move, rows in chosen.items()]
                )
        return reached[len(self._ending_at)].plans[0] if len(self._ending_at) in reached else None

    def _extensions(
        self,
        partials: _Partials,
        move: Move,
        limit: float | None,
        prepaid: np.ndarray,
        open_sizes: np.ndarray,
    ) -> _Extensions:
        changes, seconds = self._with_move(partials, slice(None), move)
        levels = changes.cumsum(axis=1, out=changes)
        peaks = levels.max(axis=1)
        for shared in move.claims:
            if size := open_sizes[column := self._columns[shared]]:
                prepaid = prepaid + size * (partials.stops[:, column] == 0)
        rows = np.flatnonzero(peaks <= (np.inf if limit is None else limit))
        cost = peaks if limit is None else seconds
        return _Extensions(move, rows, cost[rows], levels[rows, self.problem.turn], prepaid[rows])

    def _extended(self, partials: _Partials, rows: np.ndarray, move: Move) -> _Partials:
        changes, seconds = self._with_move(partials, rows, move)
        stops = partials.stops[rows]
        for shared, stop in move.claims.items():
            stops[:, self._columns[shared]] = stops[:, self._columns[shared]].clip(min=stop)
        return _Partials(changes, stops, seconds, [(*partials.plans[row], move) for row in rows])

    def _with_move(
        self, partials: _Partials, rows: np.ndarray | slice, move: Move
    ) -> tuple[np.ndarray, np.ndarray]:
        changes = partials.changes[rows] + np.diff(move.load, prepend=0, append=0)
        seconds = partials.seconds[rows] + move.seconds
        for shared, stop in move.claims.items():
            _claim(changes, seconds, partials.stops[rows, self._columns[shared]], shared, stop)
        return changes, seconds


def _claim(changes: np.ndarray, seconds: np.ndarray, claimed: np.ndarray, shared: Shared, stop: int) -> None:
    if shared.seconds:
        seconds += shared.seconds * (claimed == 0)
    if shared.nbytes:
        rows = np.flatnonzero(claimed < stop)
        changes[rows, np.maximum(claimed[rows], shared.start)] += shared.nbytes
        changes[rows, stop] -= shared.nbytes


def _cheapest(found: list[_Extensions]) -> dict[Move, np.ndarray]:
    best = min(found, key=lambda each: each.cost.min())
    return {best.move: best.rows[[best.cost.argmin()]]}


def _promising(found: list[_Extensions], most: int, slack: float) -> dict[Move, np.ndarray]:
    """The unbeaten, then the nearly so, spread evenly over the bytes that they hold."""
    rows, cost, held, prepaid = (np.concatenate(column) for column in list(zip(*found, strict=True))[1:])
    origins = np.repeat(np.arange(len(found)), [len(each.rows) for each in found])
    order = np.lexsort((cost, held))
    if len(order) > most:
        # Only plans that have prepaid as much can be compared.
        classes = [order[prepaid[order] == each] for each in np.unique(prepaid)]
        width = (held.max() - held.min()) / (most / 2) or 1
        ranked = [_ranked(members, cost, held, width, slack) for members in classes]
        order, ranks = (np.concatenate(column) for column in zip(*ranked, strict=True))
        order = order[np.argsort(ranks, kind="stable")[: max(most, np.sum(ranks <= 0))]]
    chosen = defaultdict(list)
    for each in order:
        chosen[found[origins[each]].move].append(rows[each])
    return {move: np.array(some) for move, some in chosen.items()}


def _ranked(
    members: np.ndarray, cost: np.ndarray, held: np.ndarray, width: float, slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of members in order of bytes, those within `slack` of the front, each with its rank in its band."""
    behind = cost[members] - np.minimum.accumulate(cost[members])
    members, behind = members[behind <= slack], behind[behind <= slack]
    is_new = np.append(
        True, (np.diff(held[members]) != 0) | ~np.isclose(np.diff(cost[members]), 0, atol=1e-12)
    )
    members, behind = members[is_new], behind[is_new]
    # Within a band, bytes are worth what the front's slope says.
    front = members[behind == 0]
    hull = front[_lower_hull(held[front], cost[front])]
    excess = cost[members] - np.interp(held[members], held[hull], cost[hull])
    bands = (held[members] - held[members[0]]) // width
    bands[0] = -1  # the leanest must go on, or a tight limit could be lost
    order = np.lexsort((excess, bands))
    return members[order], np.arange(len(order)) - np.searchsorted(bands[order], bands[order])


def _lower_hull(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The indices of the corners, for rising `x`. Each round drops the points above a chord."""
    corners = np.arange(len(x))
    while len(corners) > 2:
        run, rise = np.diff(x[corners]).astype(float), np.diff(y[corners])
        is_corner = rise[:-1] * run[1:] < rise[1:] * run[:-1]
        if is_corner.all():
            break
        corners = corners[np.concatenate([[True], is_corner, [True]])]
    return corners


def _joined(parts: list[_Partials]) -> _Partials:
    return _Partials(
        np.concatenate([part.changes for part in parts]),
        np.concatenate([part.stops for part in parts]),
        np.concatenate([part.seconds for part in parts]),
        [plan for part in parts for plan in part.plans],
    )
