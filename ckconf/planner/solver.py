"""Solves a `Problem` by dynamic programming along the chain.

Earlier stages affect later ones through the bytes that they leave held. So after each stage only the partial
plans on or near the Pareto front of held bytes and cost are extended, up to a limit on their number.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ckconf.planner.problem import Option, Plan, Problem, claims_of

# How many partial plans are kept after each stage. A long chain gets fewer, to bound the work.
_MOST_PARTIAL_PLANS, _FEWEST_PARTIAL_PLANS = 400, 40
_MOST_WORK = 500_000_000  # partial plans, times options, times segments
_MOST_OVER = 4  # times as many are kept if that many are each the best in their band of bytes
_RULES_OF_SLACK = 3  # a plan behind the front may still win, by reusing rules that it has paid for


class _Partials(NamedTuple):
    """Plans for the chain up to one place, a row each."""

    levels: np.ndarray  # the peak of each segment
    stops: np.ndarray  # for each shared cost, the segment up to which it is claimed
    seconds: np.ndarray
    plans: np.ndarray  # of linked lists: the last option, and the list before it or None


class _Summary(NamedTuple):
    """Partial plans with adjacent segments merged wherever every next option adds the same to both."""

    partials: _Partials
    cuts: np.ndarray  # the first segment of each merged one
    levels: np.ndarray


class _Extensions(NamedTuple):
    """The figures that rank the partial plans in `rows`, were `option` added to each."""

    option: Option
    rows: np.ndarray
    cost: np.ndarray
    held: np.ndarray
    prepaid: np.ndarray  # the part of `held` that is shared, so that later options get it free


class Solver:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # A module that is called again has its place at its first call.
        firsts = sorted({option.first for option in problem.options})
        places = {stage: place for place, stage in enumerate(firsts)}
        self._starts = {option: places[option.first] for option in problem.options}
        self._starting_at: list[list[Option]] = [[] for _ in firsts]
        self._ending_at: list[list[Option]] = [[] for _ in firsts]
        self._last_end = [0] * len(firsts)  # of the options that start at each place
        for option, start in self._starts.items():
            last = max(places.get(stage, 0) for stage in option.strategies)
            self._starting_at[start].append(option)
            self._ending_at[last].append(option)
            self._last_end[start] = max(self._last_end[start], last + 1)
        self._columns = {shared: column for column, shared in enumerate(claims_of(problem.options))}
        self._sizes = np.array([shared.nbytes for shared in self._columns], np.int64)
        self._last_claimed = np.zeros(len(self._columns), np.int64)
        self._first_claimed = np.full(len(self._columns), len(firsts))
        self._segments = np.arange(len(problem.floor))
        for option, start in self._starts.items():
            columns = [self._columns[shared] for shared in option.claims]
            self._last_claimed[columns] = np.maximum(self._last_claimed[columns], start)
            self._first_claimed[columns] = np.minimum(self._first_claimed[columns], start)
        affordable = _MOST_WORK // max(len(problem.options) * len(problem.floor), 1)
        self._most = min(max(affordable, _FEWEST_PARTIAL_PLANS), _MOST_PARTIAL_PLANS)
        self._slack = _RULES_OF_SLACK * max((shared.seconds for shared in self._columns), default=0)

    def smallest(self) -> Plan:
        plan = self.fastest(None)
        assert plan is not None
        return plan

    def fastest(self, limit: float | None) -> Plan | None:
        """The fastest plan within `limit` bytes, if there is one. With no limit, the plan of least peak."""
        stops = np.zeros((1, len(self._columns)), np.int32)
        partials: _Partials | None = _Partials(self.problem.floor[None], stops, np.zeros(1), np.array([None]))
        reached: dict[int, _Summary] = {}
        for end, options in enumerate(self._ending_at, 1):
            if partials is not None:
                reached[end - 1] = self._summary(partials, self._starting_at[end - 1])
            reached = {start: each for start, each in reached.items() if self._last_end[start] >= end}
            partials = self._advanced(reached, options, end, limit)
        if partials is None:
            return None
        plan, rest = [], partials.plans[0]
        while rest is not None:
            option, rest = rest
            plan.append(option)
        return plan[::-1]

    def _advanced(
        self, reached: dict[int, _Summary], options: list[Option], end: int, limit: float | None
    ) -> _Partials | None:
        """The partial plans worth keeping among those that end with one of `options`."""
        open_sizes = self._sizes * (self._last_claimed >= end)
        is_open = np.flatnonzero(open_sizes * (self._first_claimed < end))
        starts = {self._starts[option] for option in options} & reached.keys()
        prepaid = {
            start: (reached[start].partials.stops[:, is_open] > 0) @ open_sizes[is_open] for start in starts
        }
        found = [
            self._extensions(reached[start], option, limit, prepaid[start], open_sizes)
            for option in options
            if (start := self._starts[option]) in starts
        ]
        found = [each for each in found if len(each.rows)]
        if not found:
            return None
        slack = 0 if limit is None else self._slack
        chosen = _cheapest(found) if end == len(self._ending_at) else _promising(found, self._most, slack)
        parts = [self._extended(reached[self._starts[o]].partials, rows, o) for o, rows in chosen.items()]
        return _Partials(*map(np.concatenate, zip(*parts, strict=True)))

    def _summary(self, partials: _Partials, options: list[Option]) -> _Summary:
        claims = {claim for option in options for claim in option.claims.items() if claim[0].nbytes}
        cuts = {0, self.problem.turn, self.problem.turn + 1}.union(*(option.load for option in options))
        cuts.update(segment for shared, stop in claims for segment in (shared.start, stop))
        columns = list({self._columns[shared] for shared, _ in claims})
        cuts.update(np.unique(partials.stops[:, columns]).tolist())
        ordered = np.array(sorted(cut for cut in cuts if cut < len(self.problem.floor)))
        return _Summary(partials, ordered, np.maximum.reduceat(partials.levels, ordered, axis=1))

    def _extensions(
        self,
        summary: _Summary,
        option: Option,
        limit: float | None,
        prepaid: np.ndarray,
        open_sizes: np.ndarray,
    ) -> _Extensions:
        partials = summary.partials
        added, seconds = self._added_by(option, partials, slice(None), summary.cuts)
        levels = summary.levels + added
        peaks = levels.max(axis=1)
        for shared in option.claims:
            if size := open_sizes[column := self._columns[shared]]:
                prepaid = prepaid + size * (partials.stops[:, column] == 0)
        rows = np.flatnonzero(peaks <= (np.inf if limit is None else limit))
        cost = peaks if limit is None else seconds
        held = levels[rows, summary.cuts.searchsorted(self.problem.turn)]
        return _Extensions(option, rows, cost[rows], held, prepaid[rows])

    def _extended(self, partials: _Partials, rows: np.ndarray, option: Option) -> _Partials:
        added, seconds = self._added_by(option, partials, rows, self._segments)
        stops = partials.stops[rows]
        for shared, stop in option.claims.items():
            stops[:, self._columns[shared]] = stops[:, self._columns[shared]].clip(min=stop)
        plans = np.fromiter(((option, rest) for rest in partials.plans[rows]), object)
        return _Partials(partials.levels[rows] + added, stops, seconds, plans)

    def _added_by(
        self, option: Option, partials: _Partials, rows: np.ndarray | slice, cuts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the bytes that the option adds in each merged segment, and the new total time."""
        seconds = partials.seconds[rows] + option.seconds
        changes = np.zeros((len(seconds), len(cuts) + 1), np.int64)
        changes[:, cuts.searchsorted(list(option.load))] = list(option.load.values())
        for shared, stop in option.claims.items():
            claimed = partials.stops[rows, self._columns[shared]]
            if shared.seconds:
                seconds += shared.seconds * (claimed == 0)
            if shared.nbytes and len(further := np.flatnonzero(claimed < stop)):
                starts = np.maximum(claimed[further], shared.start)
                changes[further, cuts.searchsorted(starts)] += shared.nbytes
                changes[further, cuts.searchsorted(stop)] -= shared.nbytes
        return changes.cumsum(axis=1, out=changes)[:, :-1], seconds


def _cheapest(found: list[_Extensions]) -> dict[Option, np.ndarray]:
    best = min(found, key=lambda each: each.cost.min())
    return {best.option: best.rows[[best.cost.argmin()]]}


def _promising(found: list[_Extensions], most: int, slack: float) -> dict[Option, np.ndarray]:
    """About `most` extensions on or near the Pareto front, spread evenly over the bytes held."""
    rows, cost, held, prepaid = (np.concatenate(column) for column in list(zip(*found, strict=True))[1:])
    origins = np.repeat(np.arange(len(found)), [len(each.rows) for each in found])
    order = np.lexsort((cost, held))
    if len(order) > most:
        # Only plans that have prepaid as much can be compared.
        order = order[np.argsort(prepaid[order], kind="stable")]
        classes = np.split(order, np.flatnonzero(np.diff(prepaid[order])) + 1)
        width = (held.max() - held.min()) / (most / 2) or 1
        ranked = [_ranked(members, cost, held, width, slack) for members in classes]
        order, ranks = (np.concatenate(column) for column in zip(*ranked, strict=True))
        count = np.clip(np.sum(ranks <= 0), most, _MOST_OVER * most)
        if np.sum(ranks <= 0) > count:  # else those that have prepaid most would be the ones to go
            ranks = np.concatenate([_thinning(each) for _, each in ranked])
        order = order[np.argsort(ranks, kind="stable")[:count]]
    chosen = defaultdict(list)
    for each in order:
        chosen[found[origins[each]].option].append(rows[each])
    return {option: np.array(some) for option, some in chosen.items()}


def _ranked(
    members: np.ndarray, cost: np.ndarray, held: np.ndarray, width: float, slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """The members within `slack` of the Pareto front, and the rank of each in its band of `width` bytes.

    `members` are indices into `cost` and `held`, sorted by `held`.
    """
    behind = cost[members] - np.minimum.accumulate(cost[members])
    members, behind = members[behind <= slack], behind[behind <= slack]
    is_new = np.append(
        True, (np.diff(held[members]) != 0) | ~np.isclose(np.diff(cost[members]), 0, atol=1e-12)
    )
    members, behind = members[is_new], behind[is_new]
    # Rank by height above the front's convex hull, which trades bytes for cost at the local rate.
    front = members[behind == 0]
    hull = front[_lower_hull(held[front], cost[front])]
    excess = cost[members] - np.interp(held[members], held[hull], cost[hull])
    bands = (held[members] - held[members[0]]) // width
    bands[0] = -1  # always keep the smallest, which a tight limit may need
    order = np.lexsort((excess, bands))
    return members[order], np.arange(len(order)) - np.searchsorted(bands[order], bands[order])


def _thinning(ranks: np.ndarray) -> np.ndarray:
    """New ranks for the best of each band: the two ends, and then every 2**n-th from the largest n down."""
    best = np.flatnonzero(ranks <= 0)
    places, thinned = np.arange(len(best)), np.ones(len(ranks))
    thinned[best] = -(places & -places)
    thinned[best[[0, -1]]] = -np.inf
    return thinned


def _lower_hull(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The indices of the points on the lower convex hull. `x` must be sorted."""
    corners = np.arange(len(x))
    while len(corners) > 2:
        run, rise = np.diff(x[corners]).astype(float), np.diff(y[corners])
        is_corner = rise[:-1] * run[1:] < rise[1:] * run[:-1]
        if is_corner.all():
            break
        corners = corners[np.concatenate([[True], is_corner, [True]])]
    return corners
