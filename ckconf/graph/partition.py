"""Divides a call's storages into those that are held for backward and those that are made again.

It reads sizes alone. The runtime feeds a `Partitioner` op by op as forward runs, and carries out its answers.
The planner calls `partition` on a whole graph, and prices the result.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ckconf.graph.graph import Graph, Op, Storage

# A result this many times smaller than what it stems from is a statistic, such as a norm's mean.
# It is held, as recomputing it would take a pass over the larger tensor and save next to nothing.
_STATISTIC_RATIO = 32
_FEW_BYTES = 512  # no more than a GPU's smallest allocation


class Action(Enum):
    HOLD = auto()  # the op never runs again
    REPLAY = auto()
    NORMALISE = auto()  # a batch norm runs again from its statistics
    PACK = auto()  # a kept dropout mask is held at a byte an element, and converted back


@dataclass(slots=True, eq=False)
class Version:
    """The contents of a storage between two writes. With no recipe, it is held."""

    storage: int
    nbytes: int
    recipe: "Derivation | None" = None
    is_copy: bool = False  # packed, or taken before a write: the call's own, whoever made the storage
    read: bool = False  # by a recipe
    claimed: bool = False  # saved as it is, or has a substitute
    source: "Version | None" = None  # the kept result that it could be a substitute for


@dataclass(slots=True, eq=False)
class Derivation:
    """Work that makes values again."""

    inputs: list[Version]
    seconds: float
    peak: int  # the most that it holds while it runs, outputs included
    outputs: list[Version] = field(default_factory=list)
    reuses: Version | None = None  # the input that it turns into its output


class Partition(NamedTuple):
    saved: dict[int, Version]  # by the place of each save among the events
    offered: dict[int, Version]  # the results that can be made again, by storage
    recipes: dict[Derivation, Action]
    passing: list[Version]  # held until the forward ends, needed or not
    statistics: set[int]


def partition(graph: Graph, kept: Collection[int], *, offers: bool = False) -> Partition:
    """`kept` has the places of the ops that `keep` covers. With `offers`, the results may be dropped too."""
    input_bytes = graph.storages[graph.arguments[0]].nbytes if graph.arguments else 0
    partitioner, recipes = Partitioner(graph.storages, input_bytes), {}
    for place, event in enumerate(graph.events):
        if isinstance(event, Op):
            action = partitioner.choose(event, is_kept=place in kept)
            if (recipe := partitioner.add(event, action)) is not None:
                recipes[recipe] = action
        elif place in graph.saves:
            partitioner.save(event.storage)
    saved = {place: partitioner.value_of(save.storage) for place, save in graph.saves.items()}
    offered = partitioner.recomputable(graph.results if offers else ())
    passing = [value for value in partitioner.leaves if value.read] + list(partitioner.substitutes)
    partitioner.finish(saved.values(), offered.values())
    return Partition(saved, offered, recipes, passing, partitioner.statistics)


def needed_for(roots: Iterable[Version], at_hand: Collection[Version] = ()) -> dict[Version, None]:
    """The roots, and all that making them takes."""
    needed: dict[Version, None] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in needed:
            needed[value] = None
            if value.recipe is not None and value not in at_hand:
                pending += value.recipe.inputs
    return needed


class Partitioner:
    """Takes a call's events in order. `storages` may grow meanwhile."""

    def __init__(self, storages: Sequence[Storage], input_bytes: int) -> None:
        self._storages = storages
        self._few_bytes = min(_FEW_BYTES, input_bytes // _STATISTIC_RATIO)
        self._values: dict[int, Version] = {}
        self._blank: set[int] = set()  # allocated, and not written by any op
        self.statistics: set[int] = set()
        self.leaves: list[Version] = []
        self.substitutes: dict[Version, Version] = {}  # each with its source

    def choose(self, op: Op, *, is_kept: bool) -> Action:
        """What to do about an op that is yet to run. Only its facts and its writes need be known."""
        facts = op.facts
        fills_blank = (
            facts.overwrites and not op.writes_part and bool(op.writes) and op.writes[0] in self._blank
        )
        if is_kept or not facts.repeatable:
            return Action.PACK if facts.draws_mask and fills_blank else Action.HOLD
        if op.has_shortcut:
            return Action.NORMALISE
        # A write to a storage that is held anyway leaves nothing to recompute.
        can_replay = facts.allocates or fills_blank or all(map(self._has_recipe, op.writes))
        return Action.REPLAY if can_replay else Action.HOLD

    def add(self, op: Op, action: Action) -> Derivation | None:
        """Take an op that has run. Its recipe, if it has one, lists the values that it can make again."""
        if action is Action.PACK:
            return self._pack_mask(op.writes[0], op.elements)
        recipe, makes = None, []
        if action is not Action.HOLD:
            self.statistics.update(self._statistics_of(op))
            makes = [each for each in op.makes if each not in self.statistics]
            if makes or op.writes:
                recipe = self._recipe_for(op, makes)
        for number in op.writes:
            self._write(number, None if op.has_shortcut else recipe)
        if recipe is not None:
            for number in makes:
                self._make(number, recipe)
            if op.facts.uninitialised:
                self._blank.update(makes)
        return recipe

    def save(self, number: int) -> Version | None:
        """Take a saved tensor. Returns its value if that is to be held until `finish`, as a substitute.

        A rotated query, held in place of the projection it came from, is as large and saves work.
        """
        value = self.value_of(number)
        source = value.source
        if value.recipe is None:
            value.claimed = True
        elif source and not source.claimed and value not in self.substitutes:  # noqa: SIM102
            if source.nbytes / 2 <= value.nbytes <= source.nbytes:
                source.claimed = True
                self.substitutes[value] = source
                return value
        return None

    def finish(self, saved: Iterable[Version], offered: Collection[Version]) -> dict[Version, None]:
        """Cut the recipe of each substitute whose source nothing else needs. Returns the needed values."""
        roots = [*saved, *offered]
        useful = {value: source for value, source in self.substitutes.items() if value not in offered}
        while True:
            needed, count = needed_for(roots, useful), len(useful)
            useful = {v: source for v, source in useful.items() if v in needed and source not in needed}
            if len(useful) == count:
                break
        for value in useful:
            assert value.recipe is not None
            value.recipe.outputs.remove(value)
            value.recipe = None
        return needed

    def value_of(self, number: int) -> Version:
        # A blank storage that is read was filled by a kernel that goes round the dispatcher, as Triton's do.
        if number in self._blank or number not in self._values:
            self._blank.discard(number)
            storage = self._storages[number]
            value = self._values[number] = Version(number, storage.nbytes)
            value.source = value if storage.is_made_here and number not in self.statistics else None
            self.leaves.append(value)
        return self._values[number]

    def recomputable(self, numbers: Iterable[int]) -> dict[int, Version]:
        return {number: self._values[number] for number in numbers if self._has_recipe(number)}

    def _statistics_of(self, op: Op) -> Iterable[int]:
        """The results that are a large tensor's reduction, follow from one, or are a few fresh bytes."""
        sizes = [self._storages[each].nbytes for each in op.makes]
        if op.has_shortcut:
            return op.makes[1:]
        if len(sizes) > 1:
            return (n for n in op.makes[1:] if self._storages[n].nbytes * _STATISTIC_RATIO <= sizes[0])
        if not sizes or op.writes:
            return ()
        if op.facts.is_factory:
            return op.makes if sizes[0] <= self._few_bytes else ()
        if op.reads and (op.facts.reduces or op.reads[0] in self.statistics):
            ratio = 1 if op.reads[0] in self.statistics else _STATISTIC_RATIO
            return op.makes if sizes[0] * ratio <= self._storages[op.reads[0]].nbytes else ()
        return ()

    def _recipe_for(self, op: Op, makes: list[int]) -> Derivation:
        if op.facts.overwrites and not op.writes_part:
            self._blank.difference_update(op.writes)
        reads = [each for each in op.reads if self._storages[each].scope != "weight"]
        reads += op.makes[1:] if op.has_shortcut else ()
        made = sum(self._storages[each].nbytes for each in makes)
        recipe = Derivation([self.value_of(each) for each in reads], op.replay_seconds, made + op.workspace)
        for number in filter(self._has_recipe, op.writes):
            if self._values[number].read:
                recipe.peak += self._storages[number].nbytes
            else:
                recipe.reuses = self._values[number]
        for value in recipe.inputs:
            value.read = True
        return recipe

    def _pack_mask(self, number: int, elements: int) -> Derivation:
        packed = Version(number, elements, is_copy=True, read=True)
        self.leaves.append(packed)
        self._blank.remove(number)
        recipe = Derivation([packed], 0.0, self._storages[number].nbytes)
        self._make(number, recipe)
        return recipe

    def _has_recipe(self, number: int) -> bool:
        value = self._values.get(number)
        return value is not None and value.recipe is not None and number not in self._blank

    def _write(self, number: int, recipe: Derivation | None) -> None:
        self._blank.discard(number)
        old = self._values.get(number)
        if old is None or (old.recipe is None and not old.read):
            return
        self.substitutes.pop(old, None)
        del self._values[number]
        if old.recipe is None:
            old.is_copy = True
        elif recipe is not None:
            self._make(number, recipe)

    def _make(self, number: int, recipe: Derivation) -> None:
        value = self._values[number] = Version(number, self._storages[number].nbytes, recipe)
        sources = (each.source for each in recipe.inputs)
        value.source = next((source for source in sources if source and not source.claimed), None)
        recipe.outputs.append(value)
