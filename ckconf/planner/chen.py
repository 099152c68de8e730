"""The baseline: Algorithm 3 of Chen et al. 2016 (arXiv 1604.06174), with the search of its appendix.

The candidate split points are the links' outputs. A segment is recomputed once and whole, which is what
a selective group that keeps nothing does.
"""

import math
from typing import NamedTuple

import numpy as np

from ckconf.planner.chain import Chain
from ckconf.planner.moves import Moves
from ckconf.planner.problem import Move, Plan
from ckconf.planner.tradeoffs import routing_entries
from ckconf.planner.treatment import PLAIN, Treatment

_GRID = 6


class Split(NamedTuple):
    segments: list[range]
    between: int  # the paper's x: the outputs that are kept
    within: int  # and its y: the largest segment


def split(sizes: list[int], outputs: list[int], may_continue: list[bool], budget: float) -> Split:
    """Ends a segment as soon as its sizes pass `budget`, or where it may not go on to the next link."""
    segments = []
    start = total = between = within = 0
    for place, size in enumerate(sizes):
        total += size
        if total > budget or not may_continue[place]:
            segments.append(range(start, place + 1))
            between, within = between + outputs[place], max(within, total)
            start, total = place + 1, 0
    return Split(segments, between, within)


def searched_splits(sizes: list[int], outputs: list[int], may_continue: list[bool]) -> list[Split]:
    first = split(sizes, outputs, may_continue, 0)
    second = split(sizes, outputs, may_continue, math.sqrt(first.between * first.within))
    centre = math.sqrt(second.between * second.within)
    grid = np.linspace(centre / math.sqrt(2), centre * math.sqrt(2), _GRID)
    return [first, second, *(split(sizes, outputs, may_continue, budget) for budget in grid)]


class ChenSolver:
    """Chooses among the plans that the search meets."""

    def __init__(self, chain: Chain, moves: Moves) -> None:
        self._chain, self._moves = chain, moves
        outlines = [link.outline for link in chain.links]
        outputs = [
            sum(o.storages[n].nbytes for n in o.results if o.storages[n].is_made_here) for o in outlines
        ]
        sizes = [outline.saved_bytes + output for outline, output in zip(outlines, outputs, strict=True)]
        may_continue = [bool(borrowed) for borrowed in moves.borrowed[1:]] + [False]
        self._plans = [self._plan(found.segments) for found in searched_splits(sizes, outputs, may_continue)]
        self.problem = moves.problem_of([move for plan in self._plans for move in plan])

    def fastest(self, limit: float) -> Plan | None:
        fitting = (plan for plan in self._plans if self.problem.peak(plan) <= limit)
        return min(fitting, key=self.problem.seconds, default=None)

    def smallest(self) -> Plan:
        return min(self._plans, key=self.problem.peak)

    def _plan(self, segments: list[range]) -> Plan:
        moves = (self._move(segment) for segment in segments)
        return list({min(move.treatments): move for move in moves}.values())  # a module's calls share one

    def _move(self, segment: range) -> Move:
        outlines = [self._chain.links[number].outline for number in segment]
        treatment = Treatment("selective", frozenset().union(*map(routing_entries, outlines)))
        if len(segment) == 1:
            calls = self._moves.calls_of(segment[0])
            return self._moves.alone(calls, treatment if outlines[0].saved_bytes else PLAIN)
        move = self._moves.run(segment, treatment)
        assert move is not None
        return move
