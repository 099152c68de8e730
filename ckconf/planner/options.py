"""Lists what a policy can do to a chain, and prices each option in bytes and seconds."""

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

_KEEPS_ALONE, _KEEPS_IN_RUNS = 12, 4  # for each kind of block
_RUN_LENGTHS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_LONG_CHAIN = 256  # stages. On a longer one, a run begins only at a multiple of its length.
_WINDOW_SIZES, _WINDOW_RATIO = 14, 1.5
_RULE_PRICE = 0.001  # as a share of the step's time: a rule must gain this much to be worth reading
_LEAST_GAIN = 0.0002  # as a share of all activations: an option that saves less is not listed


class Options:
    def __init__(self, chain: Chain, nodes: Sequence[Node], costs: Costs) -> None:
        """`nodes` are the model's, in the order of `named_modules()`."""
        self._chain, self._stages, self._costs = chain, chain.stages, costs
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
            strategies = [
                t for t in self._strategies(type(stage.module), offers=False) if self._suits(t, stage)
            ]
            options += [self.alone(numbers, t) for t in self._worthwhile(stage, strategies)]
            if offload is not None and stage.outline.saved_bytes >= _LEAST_GAIN * self._activation_bytes:
                options += [self.alone(numbers, replace(t, offload=offload)) for t in [PLAIN, *strategies]]
        options += [option for run in self._runs() for option in self._run_options(run)]
        return self.problem_of(options)

    def problem_of(self, options: list[Option]) -> Problem:
        return Problem(self._chain.floor, self._stages[-1].backward if self._stages else 0, options)

    def plain(self) -> list[Option]:
        return [self.alone(numbers, PLAIN) for numbers in self._calls.values()]

    def alone(self, numbers: Sequence[int], strategy: Strategy) -> Option:
        """The same strategy for each of these stages, with no output dropped."""
        parts = [self._option({number: strategy}) for number in numbers]
        return replace(
            parts[0],
            strategies=dict.fromkeys(numbers, strategy),
            load=load_of(parts),
            claims=claims_of(parts),
            seconds=sum(part.seconds for part in parts),
        )

    def run(self, numbers: range, strategy: Strategy) -> Option | None:
        """These stages keep one input between them, if the schema can say so."""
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
        """For each stage, the outputs of the one before that only it reads, and so can be dropped."""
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

    def _best_strategies(self, cls: type, *, offers: bool) -> list[Strategy]:
        outlines = list(dict.fromkeys(stage.outline for stage in self._stages if type(stage.module) is cls))
        keeps = best_keeps(
            outlines, self._costs, offers=offers, most=_KEEPS_IN_RUNS if offers else _KEEPS_ALONE
        )
        selective = [Strategy("selective", keep) for keep in keeps]
        return [*selective, Strategy("full"), Strategy("full", nested=True)]

    def _worthwhile(self, stage: Stage, strategies: list[Strategy]) -> list[Strategy]:
        """Those that save something."""

        def extent(strategy: Strategy) -> tuple[int, int]:
            found = self._simulate((Member(stage.outline, strategy),))
            storages = (stage.outline.storages[each] for each in found.shared[0])
            exported = sum(storage.nbytes for storage in storages if storage.scope == "exported")
            return found.forward[0].after + exported, found.backward[0].peak

        least = _LEAST_GAIN * self._activation_bytes
        held, peak = extent(PLAIN)
        return [PLAIN] + [t for t in strategies if max(held - extent(t)[0], peak - extent(t)[1]) > least]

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
            strategies = self._strategies(type(stages[0].module), offers=True)
        elif any(stage.is_block and stage.outline.parts for stage in stages):
            return  # a rule for an embedding and a transformer block alike would save little, and puzzle
        else:
            routing = frozenset().union(*(routing_entries(stage.outline) for stage in stages))
            heavy = frozenset(map(Entry, FAMILIES))
            strategies = [Strategy("full"), *(Strategy("selective", routing | k) for k in (heavy, routing))]
        for strategy in strategies:
            found = self._simulate(self._members(dict.fromkeys(run, strategy)))
            suits = found.is_chained and all(self._suits(strategy, stage) for stage in stages)
            if suits and (option := self.run(run, strategy)):
                yield option

    def _suits(self, strategy: Strategy, stage: Stage) -> bool:
        routing = kept_ops(stage.outline, routing_entries(stage.outline))
        if strategy.mode == "selective":
            return routing <= kept_ops(stage.outline, strategy.keep)
        has_parts = bool(stage.outline.parts)
        return (has_parts or not strategy.nested) and (not (routing and self._costs.is_gpu))

    def _are_siblings(self, numbers: range) -> bool:
        """`group` counts siblings in the order of `named_modules()`."""
        modules = [self._stages[number].module for number in numbers]
        parent = self._nodes[modules[0]].parent
        places = [self._order[module] for module in modules]
        between = self._places[
            slice(*(bisect_left(self._places, (at,)) for at in (places[0], places[-1] + 1)))
        ]
        siblings = [module for _, module in between if self._nodes[module].parent is parent]
        return places == sorted(places) and Counter(siblings) == Counter(modules)

    # What an option costs

    def _option(self, strategies: dict[int, Strategy]) -> Option:
        first = min(strategies)
        stages = [self._stages[number] for number in strategies]
        members = self._members(strategies)
        found = self._simulate(members)
        levels: dict[int, int] = {}  # each holds up to the next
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
            claims |= self._offload(stages[0], found, levels)
            seconds += self._costs.offloading(store, sum(found.held_sizes), stages[0].outline.seconds)
        else:
            for stage, storages in reversed(list(zip(stages, found.shared, strict=True))):
                claims |= self._holdings(stage, storages)
        return Option(
            strategies=strategies,
            load={
                at: after - before
                for at, before, after in zip(levels, [0, *levels.values()], levels.values(), strict=False)
            },
            claims=claims,
            seconds=seconds,
            signature=(members, tuple(strategies.values())),
            held_by_stage=0 if store != "none" else sum(found.held_sizes) / len(stages),
        )

    def _members(self, strategies: dict[int, Strategy]) -> tuple[Member, ...]:
        """With no more than decides the simulation, so that like runs share one."""
        return tuple(
            self._member(
                self._stages[number].outline,
                Strategy(strategy.mode, strategy.keep, strategy.nested),
                self.borrowed[number] if place else (),
            )
            for place, (number, strategy) in enumerate(strategies.items())
        )

    def _holdings(self, stage: Stage, storages: list[int]) -> dict[SharedCost, int]:
        """Up to the end of its backward; or for what it made, the start, as the simulation has the rest."""
        stops = {
            self._shared[stage.allocations[each]]: stage.backward
            + (not stage.outline.storages[each].is_made_here)
            for each in storages
        }
        return {shared: stop for shared, stop in stops.items() if stop > shared.start}

    def _offload(self, stage: Stage, found: Simulation, levels: dict[int, int]) -> dict[SharedCost, int]:
        """Only what is in flight stays: a share of all that is stored, and a few tensors at the least."""
        held = sum(found.held_sizes)
        share = min(WINDOW_SHARE, WINDOW_MAX_BYTES / max(self._activation_bytes, 1))
        if stage.forward + 1 < stage.backward:
            levels[stage.forward + 1] = int(share * held)
        storages = (stage.outline.storages[each] for each in found.shared[0])
        levels[stage.backward] += sum(storage.nbytes for storage in storages if storage.scope == "imported")
        window = min(WINDOW_TENSORS * max(found.held_sizes, default=0), held)
        return {
            part: stage.backward for size, part in self._window_parts if size <= window * _WINDOW_RATIO**0.5
        }

    @cached_property
    def _window_parts(self) -> list[tuple[int, SharedCost]]:
        """All offloading shares one window. Each size that it may have, with what that adds to the last."""
        largest = max(sum(storage.nbytes for storage in stage.outline.storages) for stage in self._stages)
        sizes = [int(largest / _WINDOW_RATIO**power) for power in reversed(range(_WINDOW_SIZES))]
        start = self._stages[0].forward
        return [(size, SharedCost(size - less, start)) for less, size in pairwise([0, *sizes])]
