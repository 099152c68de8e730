"""Lists what a policy can do to a chain, and prices each move in bytes and seconds."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise, product
from typing import Literal

from torch import nn

from ckconf.planner.chain import Chain, Link
from ckconf.planner.costs import Costs
from ckconf.planner.footprint import Footprint, Member, footprint
from ckconf.planner.problem import Move, Problem, Shared, claims_of, load_of
from ckconf.planner.tradeoffs import best_keeps, routing_entries
from ckconf.planner.treatment import PLAIN, Entry, Treatment, kept_ops
from ckconf.policy import FAMILIES
from ckconf.runtime.offload.scheduler import WINDOW_MAX_BYTES, WINDOW_SHARE, WINDOW_TENSORS
from ckconf.transform.tree import Node

_KEEPS_ALONE, _KEEPS_IN_RUNS = 12, 4  # for each kind of block
_RUN_LENGTHS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32)
_LONG_CHAIN = 256  # links. On a longer one, a run begins only at a multiple of its length.
_WINDOW_SIZES, _WINDOW_RATIO = 14, 1.5
_RULE_PRICE = 0.001  # as a share of the step's time: a rule must gain this much to be worth reading
_LEAST_GAIN = 0.0002  # as a share of all activations: a move that saves less is not listed


class Moves:
    def __init__(self, chain: Chain, nodes: Sequence[Node], costs: Costs) -> None:
        """`nodes` are the model's, in the order of `named_modules()`."""
        self._chain, self._links, self._costs = chain, chain.links, costs
        self._nodes = {node.module: node for node in nodes}
        self._order = {node.module: place for place, node in enumerate(nodes)}
        self._calls: dict[nn.Module, list[int]] = defaultdict(list)
        for number, link in enumerate(chain.links):
            self._calls[link.module].append(number)
        self._activation_bytes = sum(link.outline.saved_bytes for link in chain.links)
        self._footprint = cache(lambda members: footprint(members, costs))
        self._treatments: Callable[..., list[Treatment]] = cache(self._best_treatments)
        self._shared = {each: Shared(each.nbytes, start) for each, start in chain.free_from.items()}
        self._is_group = cache(self._are_siblings)
        self._member = cache(Member)
        self._places = sorted((self._order[module], module) for module in self._calls)
        self._rule = cache(lambda *identity: Shared(seconds=_RULE_PRICE * chain.seconds))

    def problem(self, offload: Literal["cpu", "disk"] | None = None) -> Problem:
        moves = []
        for numbers in self._calls.values():
            link = self._links[numbers[0]]
            treatments = [
                t for t in self._treatments(type(link.module), offers=False) if self._suits(t, link)
            ]
            moves += [self.alone(numbers, t) for t in self._worthwhile(link, treatments)]
            if offload is not None and link.outline.saved_bytes >= _LEAST_GAIN * self._activation_bytes:
                moves += [self.alone(numbers, replace(t, offload=offload)) for t in [PLAIN, *treatments]]
        moves += [move for run in self._runs() for move in self._run_moves(run)]
        return self.problem_of(moves)

    def problem_of(self, moves: list[Move]) -> Problem:
        return Problem(self._chain.floor, self._links[-1].backward if self._links else 0, moves)

    def plain(self) -> list[Move]:
        return [self.alone(numbers, PLAIN) for numbers in self._calls.values()]

    def alone(self, numbers: Sequence[int], treatment: Treatment) -> Move:
        """The same treatment for each of these links, with no output dropped."""
        parts = [self._move({number: treatment}) for number in numbers]
        return replace(
            parts[0],
            treatments=dict.fromkeys(numbers, treatment),
            load=load_of(parts),
            claims=claims_of(parts),
            seconds=sum(part.seconds for part in parts),
        )

    def run(self, numbers: range, treatment: Treatment) -> Move | None:
        """These links keep one input between them, if the schema can say so."""
        if self._is_group(numbers):
            return self._move(dict.fromkeys(numbers, replace(treatment, group=len(numbers))))
        if treatment.mode != "selective":
            return None
        return self._move(
            dict.fromkeys(numbers, replace(treatment, drop_output=True)) | {numbers[-1]: treatment}
        )

    def calls_of(self, number: int) -> list[int]:
        return self._calls[self._links[number].module]

    @cached_property
    def borrowed(self) -> list[tuple[tuple[int, int], ...]]:
        """For each link, the outputs of the one before that nothing else needs. Only those can be dropped."""
        found: list[tuple[tuple[int, int], ...]] = [()]
        for number, link in enumerate(self._links[1:], 1):
            earlier = self._links[number - 1]
            pairs = tuple(
                (link.allocations.index(allocation), there)
                for there in earlier.outline.results
                if self._chain.users.get(allocation := earlier.allocations[there]) == [number - 1, number]
                and self._chain.free_from[allocation] <= self._links[-1].backward
                and earlier.outline.storages[there].is_made_here
            )
            is_simple = len(self._calls[link.module]) == len(self._calls[earlier.module]) == 1
            found.append(pairs if is_simple and not link.outline.writes_to_imports else ())
        return found

    # Which moves there are

    def _best_treatments(self, cls: type, *, offers: bool) -> list[Treatment]:
        outlines = list(dict.fromkeys(link.outline for link in self._links if type(link.module) is cls))
        keeps = best_keeps(
            outlines, self._costs, offers=offers, most=_KEEPS_IN_RUNS if offers else _KEEPS_ALONE
        )
        selective = [Treatment("selective", keep) for keep in keeps]
        return [*selective, Treatment("full"), Treatment("full", nested=True)]

    def _worthwhile(self, link: Link, treatments: list[Treatment]) -> list[Treatment]:
        """Those that save something."""

        def extent(treatment: Treatment) -> tuple[int, int]:
            found = self._footprint((Member(link.outline, treatment),))
            storages = (link.outline.storages[each] for each in found.shared[0])
            exported = sum(storage.nbytes for storage in storages if storage.scope == "exported")
            return found.forward[0].after + exported, found.backward[0].peak

        least = _LEAST_GAIN * self._activation_bytes
        held, peak = extent(PLAIN)
        return [PLAIN] + [t for t in treatments if max(held - extent(t)[0], peak - extent(t)[1]) > least]

    def _runs(self) -> Iterator[range]:
        longest = max(2 * math.isqrt(len(self._links)) + 2, 6)
        for first, length in product(range(len(self._links)), _RUN_LENGTHS):
            may_begin = len(self._links) <= _LONG_CHAIN or first % length == 0
            is_linked = may_begin and all(self.borrowed[first + 1 : first + length])
            if is_linked and length <= min(longest, len(self._links) - first):
                yield range(first, first + length)

    def _run_moves(self, run: range) -> Iterator[Move]:
        links = self._links[run.start : run.stop]
        dropped = (links[0].outline.storages[there].nbytes for _, there in self.borrowed[run[1]])
        if sum(dropped) <= _LEAST_GAIN * self._activation_bytes:
            return
        if len({type(link.module) for link in links}) == 1:
            treatments = self._treatments(type(links[0].module), offers=True)
        elif any(link.is_block and link.outline.parts for link in links):
            return  # a rule for an embedding and a transformer block alike would save little, and puzzle
        else:
            routing = frozenset().union(*(routing_entries(link.outline) for link in links))
            heavy = frozenset(map(Entry, FAMILIES))
            treatments = [Treatment("full"), *(Treatment("selective", routing | k) for k in (heavy, routing))]
        for treatment in treatments:
            found = self._footprint(self._members(dict.fromkeys(run, treatment)))
            suits = found.is_linked and all(self._suits(treatment, link) for link in links)
            if suits and (move := self.run(run, treatment)):
                yield move

    def _suits(self, treatment: Treatment, link: Link) -> bool:
        routing = kept_ops(link.outline, routing_entries(link.outline))
        if treatment.mode == "selective":
            return routing <= kept_ops(link.outline, treatment.keep)
        has_parts = bool(link.outline.parts)
        return (has_parts or not treatment.nested) and (not (routing and self._costs.host_runs_ahead))

    def _are_siblings(self, numbers: range) -> bool:
        """`group` counts siblings in the order of `named_modules()`."""
        modules = [self._links[number].module for number in numbers]
        parent = self._nodes[modules[0]].parent
        places = [self._order[module] for module in modules]
        between = self._places[
            slice(*(bisect_left(self._places, (at,)) for at in (places[0], places[-1] + 1)))
        ]
        siblings = [module for _, module in between if self._nodes[module].parent is parent]
        return places == sorted(places) and Counter(siblings) == Counter(modules)

    # What a move costs

    def _move(self, treatments: dict[int, Treatment]) -> Move:
        first = min(treatments)
        links = [self._links[number] for number in treatments]
        members = self._members(treatments)
        found = self._footprint(members)
        levels: dict[int, int] = {}  # each holds up to the next
        stages = [(link.forward, stage) for link, stage in zip(links, found.forward, strict=True)]
        stages += [(link.backward, stage) for link, stage in zip(links, found.backward, strict=True)][::-1]
        for segment, stage in stages:
            levels[segment], levels[segment + 1] = stage
        claims = {
            self._rule(treatment, link.is_block): 1
            for link, treatment in zip(links, treatments.values(), strict=True)
            if treatment != PLAIN
        }
        seconds = found.seconds
        if (store := treatments[first].offload) != "none":
            claims |= self._offload(links[0], found, levels)
            seconds += self._costs.offloading(store, sum(found.held_sizes), links[0].outline.seconds)
        else:
            for link, storages in reversed(list(zip(links, found.shared, strict=True))):
                claims |= self._holdings(link, storages)
        return Move(
            treatments=treatments,
            load={
                at: after - before
                for at, before, after in zip(levels, [0, *levels.values()], levels.values(), strict=False)
            },
            claims=claims,
            seconds=seconds,
            likeness=(members, tuple(treatments.values())),
            held_by_link=0 if store != "none" else sum(found.held_sizes) / len(links),
        )

    def _members(self, treatments: dict[int, Treatment]) -> tuple[Member, ...]:
        """With no more than decides the footprint, so that like runs share one."""
        return tuple(
            self._member(
                self._links[number].outline,
                Treatment(treatment.mode, treatment.keep, treatment.nested),
                self.borrowed[number] if place else (),
            )
            for place, (number, treatment) in enumerate(treatments.items())
        )

    def _holdings(self, link: Link, storages: list[int]) -> dict[Shared, int]:
        """Up to the end of its backward; or for what it made, the start, as the footprint has the rest."""
        stops = {
            self._shared[link.allocations[each]]: link.backward
            + (not link.outline.storages[each].is_made_here)
            for each in storages
        }
        return {shared: stop for shared, stop in stops.items() if stop > shared.start}

    def _offload(self, link: Link, found: Footprint, levels: dict[int, int]) -> dict[Shared, int]:
        """Only what is in flight stays: a share of all that is stored, and a few tensors at the least."""
        held = sum(found.held_sizes)
        share = min(WINDOW_SHARE, WINDOW_MAX_BYTES / max(self._activation_bytes, 1))
        if link.forward + 1 < link.backward:
            levels[link.forward + 1] = int(share * held)
        storages = (link.outline.storages[each] for each in found.shared[0])
        levels[link.backward] += sum(storage.nbytes for storage in storages if storage.scope == "imported")
        window = min(WINDOW_TENSORS * max(found.held_sizes, default=0), held)
        return {
            part: link.backward for size, part in self._window_parts if size <= window * _WINDOW_RATIO**0.5
        }

    @cached_property
    def _window_parts(self) -> list[tuple[int, Shared]]:
        """All offloading shares one window. Each size that it may have, with what that adds to the last."""
        largest = max(sum(storage.nbytes for storage in link.outline.storages) for link in self._links)
        sizes = [int(largest / _WINDOW_RATIO**power) for power in reversed(range(_WINDOW_SIZES))]
        start = self._links[0].forward
        return [(size, Shared(size - less, start)) for less, size in pairwise([0, *sizes])]
