"""The baseline: Algorithm 3 of Chen et al. 2016 (arXiv 1604.06174), with the search of its appendix.

The candidate split points are the stages' outputs. A segment is recomputed once and whole, which is what
a selective group that keeps nothing does.
"""

import math
from typing import NamedTuple

import numpy as np

from ckconf.planner.chain import Chain
from ckconf.planner.keep_search import routing_entries
from ckconf.planner.options import Options
from ckconf.planner.problem import Option, Plan
from ckconf.planner.strategy import PLAIN, Strategy

_GRID = 6


class Split(NamedTuple):
    segments: list[range]
    between: int  # the paper's x: the outputs that are kept
    within: int  # and its y: the largest segment


def split(sizes: list[int], outputs: list[int], may_continue: list[bool], budget: float) -> Split:
    """Ends a segment as soon as its sizes pass `budget`, or where it may not go on to the next stage."""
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
    """Has `Solver`'s methods, and chooses among the few plans that the paper's search produces."""

    def __init__(self, chain: Chain, options: Options) -> None:
        self._chain, self._options = chain, options
        outlines = [stage.outline for stage in chain.stages]
        outputs = [
            sum(o.storages[n].nbytes for n in o.results if o.storages[n].is_made_here) for o in outlines
        ]
        sizes = [outline.saved_bytes + output for outline, output in zip(outlines, outputs, strict=True)]
        may_continue = [bool(borrowed) for borrowed in options.borrowed[1:]] + [False]
        self._plans = [self._plan(found.segments) for found in searched_splits(sizes, outputs, may_continue)]
        self.problem = options.problem_of([option for plan in self._plans for option in plan])

    def fastest(self, limit: float) -> Plan | None:
        fitting = (plan for plan in self._plans if self.problem.peak(plan) <= limit)
        return min(fitting, key=self.problem.seconds, default=None)

    def smallest(self) -> Plan:
        return min(self._plans, key=self.problem.peak)

    def _plan(self, segments: list[range]) -> Plan:
        options = map(self._option, segments)
        return list({option.first: option for option in options}.values())  # a module's calls share one

    def _option(self, segment: range) -> Option:
        outlines = [self._chain.stages[number].outline for number in segment]
        strategy = Strategy("selective", frozenset().union(*map(routing_entries, outlines)))
        if len(segment) == 1:
            calls = self._options.calls_of(segment[0])
            return self._options.alone(calls, strategy if outlines[0].saved_bytes else PLAIN)
        option = self._options.run(segment, strategy)
        assert option is not None
        return option
