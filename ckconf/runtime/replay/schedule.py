"""Decides which calls of a region get a full check. The others are checked by samples."""

from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Any

from torch import Tensor

WARMUP_STEPS = 2
_LONGEST_INTERVAL = 1024
# After this many forwards with no backward, nothing is to be learnt by waiting for one.
_MOST_CALLS_TO_LEARN = 8
# Limits for a region that seldom does the same thing twice.
_MOST_SITUATIONS = 256
_MOST_STRUCTURES = 8
_ITEMS_LOOKED_AT = 8


def is_checked_step(step: int) -> bool:
    """True of 1, 2, 4, 8 and so on up to 1,024, and then of its multiples."""
    return step & (step - 1) == 0 or step % _LONGEST_INTERVAL == 0


class Schedule:
    """The steps of one region in one situation. A step ends with the backward of any of its calls.

    A check that is due stays due until a backward has passed it.
    """

    def __init__(self) -> None:
        self.step = 1
        self._structures: set[Hashable] = set()
        self._due = WARMUP_STEPS
        self._passed = 0
        self._saw_backward = False
        self._calls_in_step = 0

    @property
    def is_warming_up(self) -> bool:
        return self._passed < WARMUP_STEPS

    @property
    def is_learning(self) -> bool:
        return self.is_warming_up and self._calls_in_step < _MOST_CALLS_TO_LEARN

    def begin_call(self) -> bool:
        """Count a call, and say whether to check it."""
        if self._saw_backward:
            self.step += 1
            self._saw_backward, self._calls_in_step = False, 0
            if is_checked_step(self.step):
                self._due = max(self._due, self.step)
        self._calls_in_step += 1
        return self._passed < self._due

    def note_backward(self, passed_step: int) -> None:
        self._saw_backward = True
        self._passed = max(self._passed, passed_step)

    def check_next_step(self) -> None:
        self._due = max(self._due, self.step + 1)

    def is_new(self, structure: Hashable) -> bool:
        """Whether no call has had this structure. False once there have been too many to remember."""
        if structure in self._structures or len(self._structures) > _MOST_STRUCTURES:
            return False
        self._structures.add(structure)
        return True


class CallCheck:
    """Whether one call gets a full check."""

    __slots__ = ("_step", "is_on", "is_warm_up", "schedule")

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.is_on = schedule.begin_call()
        self.is_warm_up = schedule.is_warming_up
        self._step = schedule.step

    def end_first_run(self, structure: Hashable) -> None:
        """`structure` tells one path through forward from another. A new one may have noise to measure."""
        if self.schedule.is_new(structure) and not self.is_on:
            self.schedule.check_next_step()

    def note_backward(self, *, is_conclusive: bool = True) -> None:
        """Call when backward has come to this call, and any check of it has passed."""
        self.schedule.note_backward(self._step if self.is_on and is_conclusive else 0)


class Schedules:
    """A region's schedules, one for each situation that it has been called in."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Schedule] = {}
        self.latest: Schedule | None = None

    def of(self, situation: Hashable) -> Schedule:
        schedule = self._known.get(situation)
        if schedule is None:
            if len(self._known) >= _MOST_SITUATIONS:
                self._known.clear()
            schedule = self._known[situation] = Schedule()
        self.latest = schedule
        return schedule


def argument_structure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What kinds of arguments a call has. Sizes and numbers are left out, as they vary in any run."""
    return _kinds_of((*args, *kwargs.values()), 0), *kwargs


def _kinds_of(values: Iterable[Any], depth: int) -> Hashable:
    kinds: list[Any] = []
    for value in values:
        if value is None or (kind := type(value)) is bool:
            kinds.append(value)
        elif kind is Tensor or isinstance(value, Tensor):
            kinds += value.dtype, value.ndim, value.requires_grad
        elif depth < 2 and isinstance(value, (tuple, list, dict)):
            items = value.values() if isinstance(value, dict) else value
            kinds.append(_kinds_of(islice(items, _ITEMS_LOOKED_AT), depth + 1))
        else:
            kinds.append(kind)
    return tuple(kinds)
