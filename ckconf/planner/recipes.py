"""What the runtime would hold for one stage under a strategy, and how it would make the rest.

This follows the runtime on sizes alone, which is a thousand times
quicker than a trace. A property test holds the two together.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ckconf.planner.costs import Costs
from ckconf.planner.outline import Op, Outline, Save
from ckconf.planner.strategy import Strategy, kept_ops


@dataclass(slots=True, eq=False)
class Value:
    """The contents of a storage. With no recipe, it is held."""

    storage: int
    nbytes: int
    recipe: "Recipe | None" = None
    is_copy: bool = False  # packed, or taken before a write: the stage's own, whoever made the storage
    read: bool = False
    claimed: bool = False
    source: "Value | None" = None  # the kept result that it could be held in place of


@dataclass(slots=True, eq=False)
class Recipe:
    inputs: list[Value]
    seconds: float
    peak: int  # the most that it holds while it runs, outputs included
    outputs: list[Value] = field(default_factory=list)
    reuses: Value | None = None  # the input that it turns into its output


@dataclass
class Recipes:
    saved: dict[int, Value]  # by the place of each save among the events
    offered: dict[int, Value]  # the results that it can make again, by storage
    seconds: float = 0.0  # the region's own work
    passing: list[Value] = field(default_factory=list)  # held until the forward ends, needed or not


def recipes_for(outline: Outline, strategy: Strategy, costs: Costs, *, offers: bool = False) -> Recipes:
    if strategy.mode == "selective":
        return selective(outline, kept_ops(outline, strategy.keep), costs, offers=offers)
    if strategy.mode == "full":
        return _full(outline, costs, nested=strategy.nested, offers=offers)
    held = [Value(number, storage.nbytes) for number, storage in enumerate(outline.storages)]
    return Recipes({place: held[save.storage] for place, save in outline.saves.items()}, {})


def needed_for(roots: Iterable[Value], at_hand: Collection[Value] = ()) -> dict[Value, None]:
    needed: dict[Value, None] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value not in needed:
            needed[value] = None
            if value.recipe is not None and value not in at_hand:
                pending += value.recipe.inputs
    return needed


def selective(outline: Outline, kept: Collection[int], costs: Costs, *, offers: bool) -> Recipes:
    tape = _Tape(outline, costs)
    for place, event in enumerate(outline.events):
        if isinstance(event, Op):
            tape.run(event, is_kept=place in kept)
        elif place in outline.saves:
            tape.save(event.storage)
    saved = {place: tape.value_of(save.storage) for place, save in outline.saves.items()}
    results = {each: tape.value_of(each) for each in outline.results} if offers else {}
    offered = {storage: value for storage, value in results.items() if value.recipe is not None}
    passing = [value for value in tape.leaves if value.read] + list(tape.stand_ins)
    tape.exchange([*saved.values()], [*offered.values()])
    seconds = (len(outline.ops) + outline.views / 2) * costs.recording + _overhead(outline, costs)
    return Recipes(saved, offered, seconds + tape.seconds, passing)


class _Tape:
    def __init__(self, outline: Outline, costs: Costs) -> None:
        self._storages, self._statistics, self._costs = outline.storages, outline.statistics, costs
        self._values: dict[int, Value] = {}
        self._blank: set[int] = set()
        self.seconds = 0.0  # added to the forward
        self.leaves: list[Value] = []
        self.stand_ins: dict[Value, Value] = {}

    def value_of(self, number: int) -> Value:
        if number in self._blank or number not in self._values:
            self._blank.discard(number)
            storage = self._storages[number]
            value = self._values[number] = Value(number, storage.nbytes)
            value.source = value if storage.is_made_here and number not in self._statistics else None
            self.leaves.append(value)
        return self._values[number]

    def run(self, op: Op, *, is_kept: bool) -> None:
        facts, recipe = op.facts, None
        if facts.draws_mask and is_kept and self._blank.intersection(op.writes):
            return self._pack_mask(op.writes[0], op.elements)
        if facts.overwrites and not is_kept:
            self._blank.difference_update(op.writes)
        can_repeat = facts.allocates or facts.is_factory or all(map(self._has_recipe, op.writes))
        makes = [each for each in op.makes if each not in self._statistics]
        if facts.repeatable and can_repeat and not is_kept and (makes or op.writes):
            reads = [each for each in op.reads if self._storages[each].scope != "weight"]
            reads += op.makes[1:] if op.shortcut_seconds else ()
            inputs = [self.value_of(each) for each in reads]
            made = sum(self._storages[each].nbytes for each in makes)
            seconds = op.shortcut_seconds or op.seconds
            recipe = Recipe(inputs, seconds + self._costs.recording, made + op.workspace)
            for number in filter(self._has_recipe, op.writes):
                if self._values[number].read:
                    recipe.peak += self._storages[number].nbytes
                else:
                    recipe.reuses = self._values[number]
            for value in inputs:
                value.read = True
        for number in op.writes:
            self._write(number, recipe)
        if recipe is not None:
            for number in makes:
                self._make(number, recipe)
            if facts.uninitialised:
                self._blank.update(makes)

    def save(self, number: int) -> None:
        value = self.value_of(number)
        source = value.source
        if value.recipe is None:
            value.claimed = True
        elif source and not source.claimed and value not in self.stand_ins:  # noqa: SIM102
            if source.nbytes / 2 <= value.nbytes <= source.nbytes:
                source.claimed = True
                self.stand_ins[value] = source

    def exchange(self, saved: list[Value], offered: list[Value]) -> None:
        stand_ins = {value: source for value, source in self.stand_ins.items() if value not in offered}
        while stand_ins:
            needed = needed_for(saved + offered, stand_ins)
            useful = {v: source for v, source in stand_ins.items() if v in needed and source not in needed}
            if len(useful) == len(stand_ins):
                break
            stand_ins = useful
        for value in stand_ins:
            assert value.recipe is not None
            value.recipe.outputs.remove(value)
            value.recipe = None

    def _pack_mask(self, number: int, elements: int) -> None:
        nbytes = self._storages[number].nbytes
        packed = Value(number, elements, is_copy=True, read=True)
        seconds = (nbytes + elements) / self._costs.memory_bytes + self._costs.recording
        self.seconds += seconds
        self.leaves.append(packed)
        self._blank.remove(number)
        self._make(number, Recipe([packed], seconds, nbytes))

    def _has_recipe(self, number: int) -> bool:
        value = self._values.get(number)
        return value is not None and value.recipe is not None and number not in self._blank

    def _write(self, number: int, recipe: Recipe | None) -> None:
        self._blank.discard(number)
        old = self._values.get(number)
        if old is None or (old.recipe is None and not old.read):
            return
        self.stand_ins.pop(old, None)
        del self._values[number]
        if old.recipe is None:
            old.is_copy = True
        elif recipe is not None:
            self._make(number, recipe)

    def _make(self, number: int, recipe: Recipe) -> None:
        value = self._values[number] = Value(number, self._storages[number].nbytes, recipe)
        sources = (each.source for each in recipe.inputs)
        value.source = next((source for source in sources if source and not source.claimed), None)
        recipe.outputs.append(value)


def _full(outline: Outline, costs: Costs, *, nested: bool, offers: bool) -> Recipes:
    storages = outline.storages
    written = {number for op in outline.ops.values() for number in op.writes}
    inputs = {
        number: Value(number, storage.nbytes, is_copy=number in written)
        for number, storage in enumerate(storages)
        if storage.scope == "imported"
    }
    parts = outline.parts if nested else ()
    everything = range(len(outline.events))
    in_parts = {place for part in parts for place in part.events}
    own = {place: save for place, save in outline.saves.items() if place not in in_parts}
    # To the outer region, the inputs that a part holds are saved as the part begins.
    wanted = [(place, save.storage) for place, save in own.items()]
    wanted += [(part.events.start, each) for part in parts for each in part.arguments]
    wanted = [(place, number) for place, number in wanted if storages[number].scope != "weight"]
    values = _replayed(outline, everything, inputs, wanted)
    saved = {place: values[save.storage] for place, save in own.items()}
    for part in parts:
        saves: dict[int, Save] = {p: save for p, save in outline.saves.items() if p in part.events}
        arguments = {each: values[each] for each in part.arguments if each in values}
        wanted_there = [(place, save.storage) for place, save in saves.items()]
        inner = _replayed(outline, part.events, arguments, wanted_there)
        saved |= {place: inner[save.storage] for place, save in saves.items()}

    offered = {}
    if offers:
        results = [each for each in outline.results if storages[each].is_made_here]
        retained = {number for _, number in wanted}  # by the graph of the second run, until it ends
        recipe = _replay(outline, everything, list(inputs.values()), retained)
        recipe.outputs = [Value(each, storages[each].nbytes, recipe) for each in results]
        offered = dict(zip(results, recipe.outputs, strict=True))
    seconds = 2 * _overhead(outline, costs) + len(parts) * 3 * costs.region
    return Recipes(saved, offered, seconds, [value for value in inputs.values() if value.is_copy])


def _replayed(
    outline: Outline, events: range, inputs: dict[int, Value], wanted: list[tuple[int, int]]
) -> dict[int, Value]:
    """The wanted storages, from a run of `events` that stops at the last place where one is saved."""
    stop = max((place for place, _ in wanted), default=events.start)
    numbers = dict.fromkeys(number for _, number in wanted)
    recipe = _replay(outline, range(events.start, stop), list(inputs.values()), numbers)
    values = dict(inputs)
    for number in numbers:
        if number not in inputs or inputs[number].is_copy:
            values[number] = Value(number, outline.storages[number].nbytes, recipe)
            recipe.outputs.append(values[number])
    return values


def _replay(outline: Outline, events: range, inputs: list[Value], retained: Collection[int]) -> Recipe:
    ops = {place: op for place, op in outline.ops.items() if place in events}
    level = peak = sum(value.nbytes for value in inputs if value.is_copy)
    alive: list[int] = []
    for place, op in ops.items():
        dead = [each for each in alive if outline.storages[each].died <= place]
        level += sum(outline.storages[each].nbytes for each in op.makes)
        level -= sum(outline.storages[each].nbytes for each in dead)
        alive = [each for each in alive if each not in dead]
        alive += [n for n in op.makes if n not in retained and outline.storages[n].scope == "private"]
        peak = max(peak, level + op.workspace)
    return Recipe(inputs, sum(op.seconds for op in ops.values()), peak)


def _overhead(outline: Outline, costs: Costs) -> float:
    return costs.region + len(outline.saves) * costs.packing
