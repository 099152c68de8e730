"""Lists the options for a chain, and prices each in bytes and seconds.

A run is consecutive stages that hold only the input of the first, by `group` or `drop_output`.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Literal

from torch import nn

from ckconf.planner.chain import Chain, Stage
from ckconf.planner.costs import Costs
from ckconf.planner.keep_search import best_keeps, routing_entries
from ckconf.planner.problem import Option, Problem, SharedCost, claims_of, load_of
from ckconf.planner.simulation import Member, Simulation, simulate
from ckconf.planner.strategy import PLAIN, Entry, Strategy, kept_ops
from ckconf.policy import FAMILIES
from ckconf.runtime.offload.scheduler import WINDOW_MAX_BYTES, WINDOW_SHARE, WINDOW_TENSORS
from ckconf.transform.tree import Node

_KEEPS_ALONE, _KEEPS_IN_RUNS = 12, 8  # `keep` lists for each class of module
_RUN_LENGTHS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_MEDIUM_CHAIN = 48  # stages. On a longer one, runs get half as many `keep` lists.
_LONG_CHAIN = 256  # On a longer one, a run begins only at a multiple of its length.
_WINDOW_SIZES, _WINDOW_RATIO = 20, 1.3
_RULE_PRICE = 0.002  # as a share of the step's time: a rule must gain this much to be worth reading
_LEAST_GAIN = 0.0002  # as a share of all activations: an option that saves less is not listed


class Options:
    def __init__(self, chain: Chain, nodes: Sequence[Node], costs: Costs, *, compiles: bool = False) -> None:
        """`nodes` are the model's, in the order of `named_modules()`."""
        self._chain, self._stages, self._costs = chain, chain.stages, costs
        self._compiles = compiles
        self._nodes = {node.module: node for node in nodes}
        self._order = {node.module: place for place, node in enumerate(nodes)}
        self._calls: dict[nn.Module, list[int]] = defaultdict(list)
        for number, stage in enumerate(chain.stages):
            self._calls[stage.module].append(number)
        self._activation_bytes = sum(stage.outline.saved_bytes for stage in chain.stages)
        self._simulate = cache(lambda members: simulate(members, costs))
        self._strategies: Callable[..., list[Strategy]] = cache(self._best_strategies)
        self._shared = {each: SharedCost(each.nbytes, start) for each, start in chain.free_from.items()}
        self._is_group = cache(self._are_siblings)
        self._member = cache(Member)
        self._places = sorted((self._order[module], module) for module in self._calls)
        self._rule = cache(lambda *identity: SharedCost(seconds=_RULE_PRICE * chain.seconds))

    def problem(self, offload: Literal["cpu", "disk"] | None = None) -> Problem:
        options = []
        for numbers in self._calls.values():
            stage = self._stages[numbers[0]]
            strategies = [s for s in self._strategies(type(stage.module), False) if self._suits(s, stage)]
            options += [self.alone(numbers, s) for s in self._worthwhile(stage, strategies)]
            if offload is not None and stage.outline.saved_bytes >= _LEAST_GAIN * self._activation_bytes:
                options += [self.alone(numbers, replace(s, offload=offload)) for s in [PLAIN, *strategies]]
        options += [option for run in self._runs() for option in self._run_options(run)]
        return self.problem_of(options)

    def problem_of(self, options: list[Option]) -> Problem:
        return Problem(self._chain.floor, self._stages[-1].backward if self._stages else 0, options)

    def plain(self) -> list[Option]:
        return [self.alone(numbers, PLAIN) for numbers in self._calls.values()]

    def alone(self, numbers: Sequence[int], strategy: Strategy) -> Option:
        """The option that gives `strategy` to each of one module's calls, with no output dropped."""
        parts = [self._option({number: strategy}) for number in numbers]
        return replace(
            parts[0],
            strategies=dict.fromkeys(numbers, strategy),
            load=load_of(parts),
            claims=claims_of(parts),
            seconds=sum(part.seconds for part in parts),
        )

    def run(self, numbers: range, strategy: Strategy) -> Option | None:
        """The option that makes these stages a run, or None if no rule can express it."""
        if self._is_group(numbers):
            return self._option(dict.fromkeys(numbers, replace(strategy, group=len(numbers))))
        if strategy.mode != "selective":
            return None
        return self._option(
            dict.fromkeys(numbers, replace(strategy, drop_output=True)) | {numbers[-1]: strategy}
        )

    def calls_of(self, number: int) -> list[int]:
        return self._calls[self._stages[number].module]

    @cached_property
    def borrowed(self) -> list[tuple[tuple[int, int], ...]]:
        """For each stage, the inputs that the stage before could drop, as in `Member.borrowed`."""
        found: list[tuple[tuple[int, int], ...]] = [()]
        for number, stage in enumerate(self._stages[1:], 1):
            earlier = self._stages[number - 1]
            pairs = tuple(
                (stage.allocations.index(allocation), there)
                for there in earlier.outline.results
                if self._chain.users.get(allocation := earlier.allocations[there]) == [number - 1, number]
                and self._chain.free_from[allocation] <= self._stages[-1].backward
                and earlier.outline.storages[there].is_made_here
            )
            is_simple = len(self._calls[stage.module]) == len(self._calls[earlier.module]) == 1
            found.append(pairs if is_simple and not stage.outline.writes_to_imports else ())
        return found

    # Which options there are

    def _best_strategies(self, cls: type, offers: bool) -> list[Strategy]:
        outlines = list(dict.fromkeys(stage.outline for stage in self._stages if type(stage.module) is cls))
        in_runs = _KEEPS_IN_RUNS if len(self._stages) <= _MEDIUM_CHAIN else _KEEPS_IN_RUNS // 2
        keeps = best_keeps(outlines, self._costs, offers=offers, most=in_runs if offers else _KEEPS_ALONE)
        selective = [Strategy("selective", keep) for keep in keeps]
        return [*selective, Strategy("full"), Strategy("full", nested=True)]

    def _worthwhile(self, stage: Stage, strategies: list[Strategy]) -> list[Strategy]:
        """`PLAIN`, and the strategies that lower what the stage holds or its backward's peak."""

        def extent(strategy: Strategy) -> tuple[int, int]:
            found = self._simulate((Member(stage.outline, strategy),))
            storages = (stage.outline.storages[each] for each in found.shared[0])
            exported = sum(storage.nbytes for storage in storages if storage.scope == "exported")
            return found.forward[0].after + exported, found.backward[0].peak

        least = _LEAST_GAIN * self._activation_bytes
        held, peak = extent(PLAIN)
        saving = [s for s in strategies if max(held - extent(s)[0], peak - extent(s)[1]) > least]
        # Left alone, a compiled block holds what the compiler chooses, which no estimate follows.
        is_ruled = self._compiles and stage.is_block and any(s.mode == "selective" for s in saving)
        return saving if is_ruled else [PLAIN, *saving]

    def _runs(self) -> Iterator[range]:
        longest = max(2 * math.isqrt(len(self._stages)) + 2, 6)
        for first, length in product(range(len(self._stages)), _RUN_LENGTHS):
            may_begin = len(self._stages) <= _LONG_CHAIN or first % length == 0
            is_chained = may_begin and all(self.borrowed[first + 1 : first + length])
            if is_chained and length <= min(longest, len(self._stages) - first):
                yield range(first, first + length)

    def _run_options(self, run: range) -> Iterator[Option]:
        stages = self._stages[run.start : run.stop]
        dropped = (stages[0].outline.storages[there].nbytes for _, there in self.borrowed[run[1]])
        if sum(dropped) <= _LEAST_GAIN * self._activation_bytes:
            return
        if len({type(stage.module) for stage in stages}) == 1:
            strategies = self._strategies(type(stages[0].module), True)
        elif any(stage.is_block and stage.outline.parts for stage in stages):
            return  # a rule for an embedding and a transformer block alike would save little, and puzzle
        else:
            routing = frozenset().union(*(routing_entries(stage.outline) for stage in stages))
            heavy = frozenset(map(Entry, FAMILIES))
            strategies = [Strategy("full"), *(Strategy("selective", routing | k) for k in (heavy, routing))]
        for strategy in strategies:
            if self._compiles and strategy.mode == "selective":
                continue  # it would run uncompiled
            found = self._simulate(self._members(dict.fromkeys(run, strategy)))
            suits = found.is_chained and all(self._suits(strategy, stage) for stage in stages)
            if suits and (option := self.run(run, strategy)):
                yield option

    def _suits(self, strategy: Strategy, stage: Stage) -> bool:
        """False if it nests with no parts, or could route tokens differently when it recomputes."""
        routing = kept_ops(stage.outline, routing_entries(stage.outline))
        if strategy.mode == "selective":
            return routing <= kept_ops(stage.outline, strategy.keep)
        return bool(stage.outline.parts or not strategy.nested) and not (routing and self._costs.is_gpu)

    def _are_siblings(self, numbers: range) -> bool:
        """Whether they are consecutive siblings in the order of `named_modules()`, as `group` needs."""
        modules = [self._stages[number].module for number in numbers]
        parent = self._nodes[modules[0]].parent
        places = [self._order[module] for module in modules]
        start, stop = (bisect_left(self._places, (at,)) for at in (places[0], places[-1] + 1))
        siblings = [module for _, module in self._places[start:stop] if self._nodes[module].parent is parent]
        return places == sorted(places) and Counter(siblings) == Counter(modules)

    # What an option costs

    def _option(self, strategies: dict[int, Strategy]) -> Option:
        first = min(strategies)
        stages = [self._stages[number] for number in strategies]
        found = self._simulate(self._members(strategies))
        levels: dict[int, int] = {}  # by segment; each level lasts until the next one listed
        usages = [(stage.forward, usage) for stage, usage in zip(stages, found.forward, strict=True)]
        usages += [(stage.backward, usage) for stage, usage in zip(stages, found.backward, strict=True)][::-1]
        for segment, usage in usages:
            levels[segment], levels[segment + 1] = usage
        claims = {
            self._rule(strategy, stage.is_block): 1
            for stage, strategy in zip(stages, strategies.values(), strict=True)
            if strategy != PLAIN
        }
        seconds = found.seconds
        if (store := strategies[first].offload) != "none":
            claims |= self._offload(stages[0], strategies[first], found, levels)
            seconds += self._costs.offloading(store, sum(found.held_sizes), stages[0].outline.seconds)
            seconds += self._waiting_for_earlier(first, store)
        else:
            for stage, storages in reversed(list(zip(stages, found.shared, strict=True))):
                claims |= self._tensor_claims(stage, storages)
        return Option(
            strategies=strategies,
            load={at: b - a for at, (a, b) in zip(levels, pairwise([0, *levels.values()]), strict=True)},
            claims=claims,
            seconds=seconds,
            held_by_stage=0 if store != "none" else sum(found.held_sizes) / len(stages),
        )

    def _members(self, strategies: dict[int, Strategy]) -> tuple[Member, ...]:
        """The arguments for `simulate`, without the fields that it ignores, so that its cache hits."""
        return tuple(
            self._member(
                self._stages[number].outline,
                Strategy(strategy.mode, strategy.keep, strategy.nested),
                self.borrowed[number] if place else (),
            )
            for place, (number, strategy) in enumerate(strategies.items())
        )

    def _tensor_claims(self, stage: Stage, storages: list[int]) -> dict[SharedCost, int]:
        """The segment up to which the stage holds each shared storage.

        An input is held through the stage's backward. An output is claimed only until that begins, since the
        simulation counts it from there on.
        """
        stops = {
            self._shared[stage.allocations[each]]: stage.backward
            + (not stage.outline.storages[each].is_made_here)
            for each in storages
        }
        return {shared: stop for shared, stop in stops.items() if stop > shared.start}

    def _waiting_for_earlier(self, number: int, store: str) -> float:
        """A region ends only when the one before has left, so a short one hides less than that counted on."""
        if not number:
            return 0.0
        earlier, own = (stage.outline for stage in self._stages[number - 1 : number + 1])
        leaving = min(earlier.saved_bytes / self._costs.offload_bytes[store], earlier.seconds)
        return max(leaving - own.seconds, 0.0)

    def _offload(
        self, stage: Stage, strategy: Strategy, found: Simulation, levels: dict[int, int]
    ) -> dict[SharedCost, int]:
        """Takes what the stage holds off `levels`, and returns the claims on the offload window.

        That has at most one region's tensors, and all of a selective one's.
        """
        window, largest = sum(found.held_sizes), max(found.held_sizes, default=0)
        if strategy.mode != "selective":
            stored = (
                window * self._activation_bytes / max(stage.outline.saved_bytes, 1)
            )  # if all did likewise
            window = min(window, max(WINDOW_TENSORS * largest, int(WINDOW_SHARE * stored)))
            window = min(window, WINDOW_MAX_BYTES + largest)
        if stage.forward + 1 < stage.backward:
            levels[stage.forward + 1] = 0
        storages = (stage.outline.storages[each] for each in found.shared[0])
        levels[stage.backward] += sum(storage.nbytes for storage in storages if storage.scope == "imported")
        return {
            part: stage.backward for size, part in self._window_parts if size <= window * _WINDOW_RATIO**0.5
        }

    @cached_property
    def _window_parts(self) -> list[tuple[int, SharedCost]]:
        """The one offload window, in increments: each size, with its cost above the next smaller one."""
        largest = max(sum(storage.nbytes for storage in stage.outline.storages) for stage in self._stages)
        sizes = [int(largest / _WINDOW_RATIO**power) for power in reversed(range(_WINDOW_SIZES))]
        start = self._stages[0].forward
        return [(size, SharedCost(size - less, start)) for less, size in pairwise([0, *sizes])]
