"""Prices a stage under a strategy: what is held, and the time and memory that making the rest takes."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ckconf.graph.graph import Save
from ckconf.graph.partition import Action, Derivation, Version, partition
from ckconf.planner.costs import Costs
from ckconf.planner.outline import Outline
from ckconf.planner.strategy import Strategy, kept_ops


@dataclass
class Recipes:
    saved: dict[int, Version]  # by the place of each save among the events
    offered: dict[int, Version]  # the results that it can make again, by storage
    seconds: float = 0.0  # the region's own work
    passing: list[Version] = field(default_factory=list)  # held until the forward ends, needed or not


def recipes_for(outline: Outline, strategy: Strategy, costs: Costs, *, offers: bool = False) -> Recipes:
    if strategy.mode == "selective":
        return selective(outline, kept_ops(outline, strategy.keep), costs, offers=offers)
    if strategy.mode == "full":
        return _full(outline, costs, nested=strategy.nested, offers=offers)
    held = [Version(number, storage.nbytes) for number, storage in enumerate(outline.storages)]
    return Recipes({place: held[save.storage] for place, save in outline.saves.items()}, {})


def selective(outline: Outline, kept: Collection[int], costs: Costs, *, offers: bool) -> Recipes:
    parts = partition(outline, kept, offers=offers)
    for recipe, action in parts.recipes.items():
        recipe.seconds += 2 * costs.recording  # in forward, and again to replay it
        if action is Action.PACK:
            recipe.seconds += 2 * (recipe.peak + recipe.inputs[0].nbytes) / costs.memory_bytes
    # The tape is shown each write. Any other op is only compared with the route.
    writes = sum(bool(op.writes) for op in outline.ops.values())
    watching = (writes + (len(outline.ops) + outline.views) / 8) * costs.recording
    return Recipes(parts.saved, parts.offered, watching + _overhead(outline, costs), parts.passing)


def _full(outline: Outline, costs: Costs, *, nested: bool, offers: bool) -> Recipes:
    storages = outline.storages
    written = {number for op in outline.ops.values() for number in op.writes}
    inputs = {
        number: Version(number, storage.nbytes, is_copy=number in written)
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
        recipe.outputs = [Version(each, storages[each].nbytes, recipe) for each in results]
        offered = dict(zip(results, recipe.outputs, strict=True))
    seconds = 2 * _overhead(outline, costs) + len(parts) * 3 * costs.region
    return Recipes(saved, offered, seconds, [value for value in inputs.values() if value.is_copy])


def _replayed(
    outline: Outline, events: range, inputs: dict[int, Version], wanted: list[tuple[int, int]]
) -> dict[int, Version]:
    """The wanted storages, from a run of `events` that stops at the last place where one is saved."""
    stop = max((place for place, _ in wanted), default=events.start)
    numbers = dict.fromkeys(number for _, number in wanted)
    recipe = _replay(outline, range(events.start, stop), list(inputs.values()), numbers)
    values = dict(inputs)
    for number in numbers:
        if number not in inputs or inputs[number].is_copy:
            values[number] = Version(number, outline.storages[number].nbytes, recipe)
            recipe.outputs.append(values[number])
    return values


def _replay(outline: Outline, events: range, inputs: list[Version], retained: Collection[int]) -> Derivation:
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
    return Derivation(inputs, sum(op.seconds for op in ops.values()), peak)


def _overhead(outline: Outline, costs: Costs) -> float:
    return costs.region + len(outline.saves) * costs.packing
