"""Simulates forward and backward of consecutive stages on sizes alone, for their bytes and seconds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckconf.graph.partition import Derivation, Version, needed_for
from ckconf.planner.costs import Costs
from ckconf.planner.outline import Outline
from ckconf.planner.pricing import recipes_for
from ckconf.planner.strategy import Strategy


class Member(NamedTuple):
    """One stage of the run that is simulated."""

    outline: Outline
    strategy: Strategy
    # Inputs that the member before it drops: the number of each storage in this outline, and in that one.
    borrowed: tuple[tuple[int, int], ...] = ()


class Usage(NamedTuple):
    """The bytes that a run adds to the peak of one member's forward or backward, and leaves after it."""

    peak: int
    after: int


@dataclass(frozen=True)
class Simulation:
    forward: list[Usage]  # for each member
    backward: list[Usage]
    shared: list[list[int]]  # the imported and exported storages that each holds, which the usages leave out
    held_sizes: list[int]  # of all that the run holds
    seconds: float
    is_chained: bool  # each member but the first drops an input


def simulate(members: Sequence[Member], costs: Costs) -> Simulation:
    offering = [bool(following.borrowed) for following in members[1:]] + [False]
    made = [
        recipes_for(member.outline, member.strategy, costs, offers=offers)
        for member, offers in zip(members, offering, strict=True)
    ]
    owned = [needed_for([*recipes.saved.values(), *recipes.offered.values()]) for recipes in made]
    borrowers = []
    for member, values, earlier in zip(members[1:], owned[1:], made, strict=False):
        lent = {here: earlier.offered[there] for here, there in member.borrowed if there in earlier.offered}
        borrowers.append([v for v in values if v.recipe is None and v.storage in lent and not v.is_copy])
        for value in borrowers[-1]:
            value.nbytes, value.recipe = 0, Derivation([lent[value.storage]], 0.0, 0, [value])
    backward = _Backward([value for recipes in made for value in recipes.saved.values()])

    forward, shared, exported, sizes = [], [], [], []
    for member, recipes, values in zip(members, made, owned, strict=True):
        storages = member.outline.storages
        held = [value for value in values if value.recipe is None and backward.is_needed(value)]
        private = [value for value in held if value.is_copy or storages[value.storage].scope == "private"]
        others = [value for value in held if value not in private]
        before = backward.level
        backward.hold(private)
        forward.append(
            Usage(before + _forward_peak(member.outline, {*private, *recipes.passing}), backward.level)
        )
        shared.append([value.storage for value in others])
        exported.append(
            [v for v in others if storages[v.storage].scope == "exported" and not storages[v.storage].lingers]
        )
        sizes += [value.nbytes for value in held]

    usages = []
    for member, recipes, outputs in reversed(list(zip(members, made, exported, strict=True))):
        backward.hold([value for value in outputs if backward.is_needed(value)])
        usages.append(backward.run(member.outline, recipes.saved))
    seconds = backward.seconds + sum(recipes.seconds for recipes in made)
    return Simulation(forward, usages[::-1], shared, sizes, seconds, all(borrowers))


def _forward_peak(outline: Outline, held: set[Version]) -> int:
    """The most that `held` adds to the forward's peak. A storage counts from when it would be freed."""
    storages = outline.storages
    counted = (value for value in held if value.is_copy or storages[value.storage].scope == "private")
    peak = level = 0
    for died, nbytes in sorted((0 if v.is_copy else storages[v.storage].died, v.nbytes) for v in counted):
        level += nbytes
        peak = max(peak, level + outline.forward_levels[died])
    return peak


class _Backward:
    """Follows the bytes held in backward by reference counts, from saves and from recipes yet to run."""

    def __init__(self, saved: list[Version]) -> None:
        self.level = 0
        self.seconds = 0.0
        self._counted: dict[Version, int] = {}  # the bytes of the level
        self._filled: set[Version] = set()
        self._recipe_users = Counter(v.recipe for v in needed_for(saved) if v.recipe is not None)
        self._users = Counter(saved)
        self._users.update(value for recipe in self._recipe_users for value in recipe.inputs)

    def is_needed(self, value: Version) -> bool:
        return self._users[value] > 0

    def hold(self, values: list[Version]) -> None:
        for value in values:
            self._counted[value] = value.nbytes
            self.level += value.nbytes

    def run(self, outline: Outline, saved: dict[int, Version]) -> Usage:
        pending, peaks = dict(saved), [0]
        for span in outline.backward:
            self._release([pending.pop(place) for place in span.released])
            peaks += [self._make(saved[place]) + span.level_before for place in span.unpacked]
            peaks.append(self.level + span.highest_level)
        self._release(list(pending.values()))
        return Usage(max(peaks), self.level)

    def _is_empty(self, value: Version) -> bool:
        return value.recipe is not None and value not in self._filled

    def _make(self, wanted: Version) -> int:
        """Recomputes `wanted` and whatever it needs, and returns the peak level meanwhile."""
        peak, pending = self.level, [wanted]
        while pending:
            recipe = pending[-1].recipe
            if recipe is None or pending[-1] in self._filled:
                pending.pop()
            elif missing := [value for value in recipe.inputs if self._is_empty(value)]:
                pending += missing
            else:
                peak = max(peak, self.level + recipe.peak)
                self.seconds += recipe.seconds
                outputs = [value for value in recipe.outputs if self.is_needed(value)]
                if recipe.reuses is not None:
                    self.level -= self._counted.pop(recipe.reuses, 0)
                self._filled.update(outputs)
                self.hold(outputs)
                # A borrowed value is the lender's own memory, and keeps it alive.
                if not all(value.nbytes == 0 for value in outputs):
                    self._recipe_users[recipe] = 0
                    self._release(list(recipe.inputs))
        return peak

    def _release(self, values: list[Version]) -> None:
        while values:
            value = values.pop()
            self._users[value] -= 1
            if self._users[value] > 0:
                continue
            self.level -= self._counted.pop(value, 0)
            if value.recipe is not None and self._recipe_users[value.recipe] > 0:
                self._recipe_users[value.recipe] -= 1
                if self._recipe_users[value.recipe] == 0:
                    values += value.recipe.inputs
