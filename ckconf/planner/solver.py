"""Solves a problem as a mixed-integer programme, with HiGHS."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from ckconf.planner.problem import Claim, Plan, Problem, claims_of

_EXACT_UP_TO = 200  # moves
_GAP = 0.01  # beyond that, a plan may be this share worse than the best
_MOST_NODES = 200


class Solver:
    """The variables are the moves, the claims, each segment's level above its floor, and the peak."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._moves, self._claims = problem.moves, claims_of(problem.moves)
        self._choices = len(self._moves) + len(self._claims)
        self._unit = max(int(problem.floor.max()), 1) / 100
        self._width = self._choices + len(problem.floor) + 1
        self._constraints = [self._cover(), self._claimed(), *self._levels()]
        seconds = np.array([choice.seconds for choice in (*self._moves, *self._claims)])
        self._time = np.zeros(self._width)
        self._time[: self._choices] = seconds / (seconds.max() or 1) * 100

    def fastest(self, limit: float) -> Plan | None:
        """None if no plan is within `limit` bytes."""
        return self._solve(self._time, limit)

    def smallest(self) -> Plan:
        objective = np.zeros(self._width)
        objective[-1] = 1
        plan = self._solve(objective, np.inf)
        assert plan is not None
        return plan

    def _solve(self, objective: np.ndarray, limit: float) -> Plan | None:
        upper = np.full(self._width, np.inf)
        upper[: self._choices], upper[-1] = 1, limit / self._unit
        is_small = len(self._moves) <= _EXACT_UP_TO
        result = milp(
            objective,
            integrality=np.arange(self._width) < self._choices,
            bounds=Bounds(0, upper),
            constraints=self._constraints,
            options={"mip_rel_gap": 0} if is_small else {"mip_rel_gap": _GAP, "node_limit": _MOST_NODES},
        )
        if result.x is None:
            return None
        return [move for move, taken in zip(self._moves, result.x, strict=False) if taken > 0.5]

    def _cover(self) -> LinearConstraint:
        rows: list[dict[int, float]] = [{} for _ in range(self.problem.links)]
        for column, move in enumerate(self._moves):
            for link in move.treatments:
                rows[link][column] = 1
        return LinearConstraint(self._matrix(rows), 1, 1)

    def _claimed(self) -> LinearConstraint:
        """A link takes one move, so the moves there that want a claim can share a row."""
        columns = {claim: column for column, claim in enumerate(self._claims, len(self._moves))}
        wanting: dict[tuple[int, Claim], dict[int, float]] = defaultdict(dict)
        for column, move in enumerate(self._moves):
            for claim in move.claims:
                for link in move.treatments:
                    wanting[link, claim][column] = 1
        rows = [row | {columns[claim]: -1.0} for (_, claim), row in wanting.items()]
        rows += [{columns[each]: 1, columns[each.implies]: -1} for each in self._claims if each.implies]
        return LinearConstraint(self._matrix(rows), -np.inf, 0)

    def _levels(self) -> list[LinearConstraint]:
        """A level is stated by its change from the one before, since most choices change it in few places."""
        count = len(self.problem.floor)
        loads = np.zeros((count, self._choices))
        loads[:, : len(self._moves)] = np.array([move.load for move in self._moves]).T
        for column, claim in enumerate(self._claims, len(self._moves)):
            loads[claim.segments.start : claim.segments.stop, column] = claim.nbytes
        changes = sparse.csr_array(np.diff(loads, axis=0, prepend=0) / self._unit)
        steps = sparse.eye(count) - sparse.eye(count, k=-1)
        return [
            LinearConstraint(sparse.hstack([-changes, steps, sparse.csr_array((count, 1))]), 0, 0),
            LinearConstraint(
                sparse.hstack([sparse.csr_array(changes.shape), sparse.eye(count), -np.ones((count, 1))]),
                -np.inf,
                -self.problem.floor / self._unit,
            ),
        ]

    def _matrix(self, rows: Sequence[dict[int, float]]) -> sparse.csr_array:
        starts = np.cumsum([0, *map(len, rows)])
        columns = [column for row in rows for column in row]
        values = [value for row in rows for value in row.values()]
        return sparse.csr_array((values, columns, starts), shape=(len(rows), self._width))
