"""Searches for the `keep` lists on the Pareto front of bytes held and time, for one class of module."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from operator import eq
from typing import NamedTuple

from ckconf.graph.graph import Op
from ckconf.graph.partition import needed_for, partition
from ckconf.planner.costs import Costs
from ckconf.planner.outline import Outline
from ckconf.planner.pricing import selective
from ckconf.planner.strategy import Entry, kept_ops
from ckconf.policy import FAMILIES

Keeps = frozenset[Entry]

# Run again, these can choose otherwise on a GPU, and send a token to another expert.
_ROUTING_OPS = ("aten::topk", "aten::sort", "aten::argmax", "aten::multinomial")

_MOST_EXAMPLES = 3  # of one class, where its instances differ
_MOST_EVENTS = 200_000  # simulated in the searches for one class: more would gain little
_BANDS = 24  # of bytes held. The search goes on from the fastest list in each.
# What an entry must gain to be worth reading, as a share of the block's forward. An op's name costs more than
# a family, since fewer people know it and it may hold for one device only.
_FAMILY_PRICE, _OP_PRICE = 0.002, 0.006


class _Trade(NamedTuple):
    nbytes: int
    seconds: float
    keep: Keeps


def routing_entries(outline: Outline) -> Keeps:
    return frozenset(Entry(op.name) for op in outline.ops.values() if op.name in _ROUTING_OPS)


def best_keeps(outlines: Sequence[Outline], costs: Costs, *, offers: bool, most: int) -> list[Keeps]:
    """At most `most` lists for each of a few typical `outlines`, which all belong to one class."""
    by_size = sorted(outlines, key=lambda outline: -outline.saved_bytes)
    examples = list({_structure(outline): outline for outline in reversed(by_size)}.values())[::-1]
    examples = list(dict.fromkeys([*examples, by_size[len(by_size) // 2]]))[:_MOST_EXAMPLES]
    found: dict[tuple[frozenset[int], ...], Keeps] = {}
    for outline in examples:
        search = _Search(outline, costs, offers)
        for trade in _spread(search.front(found.values(), _MOST_EVENTS // len(examples)), most):
            found.setdefault(tuple(kept_ops(each, trade.keep) for each in examples), trade.keep)
    return list(found.values())


def simplest(keep: Keeps, outlines: Sequence[Outline], *, offers: bool) -> Keeps:
    """Fewer and wider entries than `keep`, with families for ops, that hold and recompute the same."""

    def effect(some: Keeps) -> Iterator[Counter[tuple[int, int, bool]]]:
        for outline, offering in product(outlines, {False, offers}):
            parts = partition(outline, kept_ops(outline, some), offers=offering)
            needed = needed_for([*parts.saved.values(), *parts.offered.values()])
            yield Counter((value.storage, value.nbytes, value.recipe is None) for value in needed)

    wanted = list(effect(keep))
    families = {op.name: op.facts.family for outline in outlines for op in outline.ops.values()}
    for ops in sorted({entry.ops for entry in keep}.difference(_ROUTING_OPS)):
        same = frozenset(entry for entry in keep if entry.ops == ops)
        wider = [Entry(name) for name in (families.get(ops), ops) if name]
        whole = (keep - same, *(keep - same | {entry} for entry in wider))
        keep = next((each for each in whole if all(map(eq, effect(each), wanted))), keep)
        for entry in sorted(keep & same):
            keep = keep - {entry} if all(map(eq, effect(keep - {entry}), wanted)) else keep
    return keep


def _structure(outline: Outline) -> tuple[tuple[str, str], ...]:
    return tuple((op.name, op.module) for op in outline.ops.values())


class _Search:
    """Pareto local search: each list that no other beats is tried with one entry more, and one fewer."""

    def __init__(self, outline: Outline, costs: Costs, offers: bool) -> None:
        self._outline, self._costs, self._offers = outline, costs, offers
        self._always = routing_entries(outline)
        self._entries = _entries(outline)
        self._results = {
            entry: [n for place in kept_ops(outline, [entry]) for n in _results_of(outline.ops[place])]
            for entry in self._entries
            if entry.ops not in FAMILIES
        }
        self._tried: dict[frozenset[int], _Trade] = {}

    def front(self, seeds: Iterable[Keeps], most_events: int) -> list[_Trade]:
        heavy = frozenset(entry for entry in self._entries if entry.ops in FAMILIES)
        for keep in (frozenset(), heavy, heavy - {Entry("attention")}, *seeds):
            self._try(keep)
        expanded: set[Keeps] = set()
        most = max(most_events // max(len(self._outline.events), 1), 2 * len(self._entries))
        while len(self._tried) < most:
            fresh = [trade.keep for trade in self._banded() if trade.keep not in expanded]
            if not fresh:
                break
            for keep in fresh:
                expanded.add(keep)
                for entry in self._entries if len(self._tried) < most else ():
                    self._try(keep ^ {entry})
        return self._banded()

    def _try(self, keep: Keeps) -> None:
        outline, keep = self._outline, keep | self._always
        kept = kept_ops(outline, keep)
        if kept in self._tried and _price_of(self._tried[kept].keep) <= _price_of(keep):
            return
        recipes = selective(outline, kept, self._costs, offers=self._offers)
        needed = needed_for([*recipes.saved.values(), *recipes.offered.values()])
        # The next block holds the output anyway, unless this one offers to make it again.
        scopes = ("private", "exported") if self._offers else ("private",)
        held = [value for value in needed if value.recipe is None]
        nbytes = sum(v.nbytes for v in held if v.is_copy or outline.storages[v.storage].scope in scopes)
        if self._offers:
            lost = (each for each in outline.results if each not in recipes.offered)
            nbytes += sum(outline.storages[n].nbytes for n in lost if all(v.storage != n for v in needed))
        seconds = sum(recipe.seconds for recipe in dict.fromkeys(v.recipe for v in needed) if recipe)
        # An entry whose own results are not held works only indirectly, and is harder to read.
        storages = {value.storage for value in held}
        roundabout = sum(storages.isdisjoint(self._results.get(entry, storages)) for entry in keep)
        price = (_price_of(keep) + roundabout * _FAMILY_PRICE) * outline.seconds
        self._tried[kept] = _Trade(nbytes, recipes.seconds + seconds + price, keep)

    def _banded(self) -> list[_Trade]:
        """The Pareto front in order of bytes, thinned to the smallest and the fastest of each band."""
        band = max(self._outline.saved_bytes // _BANDS, 1)
        ordered = sorted(self._tried.values(), key=lambda trade: trade[:2])
        front = [ordered[0]]
        for trade in ordered:
            if trade.seconds < front[-1].seconds:
                if len(front) > 1 and trade.nbytes // band == front[-1].nbytes // band:
                    front.pop()
                front.append(trade)
        return front


def _price_of(keep: Keeps) -> float:
    return sum(_FAMILY_PRICE if entry.ops in FAMILIES else _OP_PRICE for entry in keep)


def _results_of(op: Op) -> tuple[int, ...]:
    return op.makes + op.writes


def _entries(outline: Outline) -> list[Entry]:
    """Candidates: each op anywhere, and in each submodule, named by its family if that is as narrow."""
    found: dict[frozenset[int], Entry] = {kept_ops(outline, [Entry("attention")]): Entry("attention")}
    for op in outline.ops.values():
        by_name = Entry(op.name, op.module)
        by_family = Entry(op.facts.family or op.name, op.module)
        covered = kept_ops(outline, [by_name])
        is_held_anyway = op.makes and outline.statistics.issuperset(op.makes)
        if op.facts.repeatable and not (op.facts.uninitialised or is_held_anyway):
            if op.facts.family is None:
                found.setdefault(kept_ops(outline, [Entry(op.name)]), Entry(op.name))
            found.setdefault(covered, by_family if kept_ops(outline, [by_family]) == covered else by_name)
    return [entry for covered, entry in found.items() if covered]


def _spread(front: Iterable[_Trade], most: int) -> list[_Trade]:
    """Thins the front to `most`, dropping first the points that gain least on a mix of their neighbours."""
    trades = list(front)

    def gain(place: int) -> float:
        left, middle, right = trades[place - 1 : place + 2]
        width = right.nbytes - left.nbytes
        mixed = left.seconds + (right.seconds - left.seconds) * (middle.nbytes - left.nbytes) / width
        return (mixed - middle.seconds) * width

    while len(trades) > max(most, 2):
        del trades[min(range(1, len(trades) - 1), key=gain)]
    return trades
