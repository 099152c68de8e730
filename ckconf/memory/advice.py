"""`advise`: what to change so that a step fits, confirmed by estimate."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ckconf.memory.estimation import Progress, estimate
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room, target_of_budget
from ckconf.memory.step import Step
from ckconf.notes import Note, NoteKind
from ckconf.policy import Policy, format_size, load_policy


@dataclass(frozen=True, kw_only=True)
class Advice:
    """`str()` says what to change and the peak that it gives, or what cannot be made smaller."""

    note: Note
    estimate: Estimate  # with the change; if nothing fits, the least that was reached
    policy: Policy | None = None  # the policy to use, if it is not the one that was given
    overrides: tuple[str, ...] = ()  # the whole change, as arguments for the command line

    @property
    def fits(self) -> bool:
        return self.note.kind is NoteKind.CHANGE

    def __str__(self) -> str:
        return self.note.text


def advise(
    model: nn.Module,
    step: Step,
    policy: Any = None,
    *,
    budget: int | str,
    reserve: int | str = 0,
    known: Estimate | None = None,
    progress: Progress | None = None,
    target: str | None = None,
    **placement: Any,
) -> Advice:
    """The mildest change with which a step that does not fit `budget`, a size or a card, is estimated to fit.

    `known`, the estimate of the step as it is, spares a trace. The other keywords are those of `estimate`.
    """
    room = Room.of(budget, reserve, placement.get("capacity"))
    placement |= {"target": target_of_budget(budget, target), "progress": progress}
    found = estimate(model, step, "builtin:full", **placement)
    peak = format_size(found.peak_bytes)
    if room.holds(found):
        note = Note(NoteKind.CHANGE, f"With ckpt=full it fits, at an estimated peak of {peak}.")
        return Advice(note=note, estimate=found, policy=load_policy("builtin:full"), overrides=("ckpt=full",))
    note = Note(NoteKind.OUT_OF_REACH, f"With ckpt=full the peak is {peak}, held by {found.holders()}.")
    return Advice(note=note, estimate=found)
