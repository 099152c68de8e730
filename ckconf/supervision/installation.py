"""A run's policy on its models."""

import weakref
from contextlib import suppress
from dataclasses import replace
from os import PathLike

import torch
from torch import nn

from ckconf import runtime
from ckconf.errors import BudgetError
from ckconf.notes import Note, NoteKind
from ckconf.policy import format_size
from ckconf.report.documents import assignment_document
from ckconf.runtime.identity import WeakIdDict
from ckconf.supervision.record import Record
from ckconf.supervision.training import Training, unmatched_rules
from ckconf.transform import Assignment, Handle, assign, idle_notes, install
from ckconf.transform.handle import NO_ROOM, later_notes, uninstall
from ckconf.transform.loading.held import held_bytes


class Installation:
    """It holds no module, so that the script can delete one model of several."""

    def __init__(self, training: Training, record: Record, offload_dir: str | PathLike[str] | None) -> None:
        self.training, self.record, self._offload_dir = training, record, offload_dir
        self._notes: WeakIdDict[nn.Module, list[Note]] = WeakIdDict()
        self._installed: weakref.WeakSet[runtime.Region] = weakref.WeakSet()
        self._replaced: list[tuple[weakref.ref[nn.Module], str]] = []
        self.is_untried = False  # no whole step has run since the latest plan was put on

    @property
    def replaced(self) -> list[tuple[nn.Module, str]]:
        """The switches of the models' own checkpointing."""
        return [(each, switch) for reference, switch in self._replaced if (each := reference()) is not None]

    def _regions_on(self, model: nn.Module) -> list[runtime.Region]:
        return [each for each in runtime.regions(model) if each in self._installed]

    def check_rules(self) -> None:
        """A rule need not match in each of several models. One that matches in none is refused as usual."""
        training, policy = self.training, self.record.policy
        if training.is_lenient and (rules := unmatched_rules(policy, [*training.models, *training.others])):
            assign(training.models[0], replace(policy, rules=rules))

    @property
    def regions(self) -> list[runtime.Region]:
        return [region for model in self.training.models for region in runtime.regions(model)]

    def apply(self, models: list[nn.Module], *, awaits_plan: bool = False) -> list[Handle]:
        """Puts the record's policy on these of the training's models.

        With `awaits_plan`, an empty policy does not bring in the weights that had no room at loading.
        """
        record, training, had_replaced = self.record, self.training, bool(self.replaced)
        assignments, handles = training.assignments(record.policy), []
        for model, assignment in zip(training.models, assignments, strict=True):
            if id(model) in map(id, models):
                for note in () if training.is_own else assignment.warnings:
                    if note.kind is not NoteKind.REPLACED:  # trainers turn their own on by default
                        record.warn(f"{record.policy.source}: {note}")
                if awaits_plan and not assignment.specs and held_bytes([model]):
                    handles.append(Handle(model, assignment, regions=[]))
                else:
                    handles.append(self._install(model, assignment))
                    self._installed.update(runtime.regions(model))
                self._notes[model] = list(assignment.notes)
                self._replaced += [
                    (weakref.ref(m), name) for m, name in assignment.own_checkpointing.switches
                ]
        if self.replaced and not (had_replaced or training.is_own):
            record.inform("the policy takes the place of the model's own checkpointing.")
        record.facts |= {
            "model": " and ".join(training.named_models),
            **assignment_document(*assignments, policy=record.policy),
            "policy_yaml": record.policy.to_yaml(),
            "regions": sum(len(each.specs) for each in assignments),
            "other_models_bytes": training.bytes_of(training.others),
        }
        return handles

    def _install(self, model: nn.Module, assignment: Assignment) -> Handle:
        try:
            return install(model, assignment, offload_dir=self._offload_dir)
        except torch.OutOfMemoryError:
            raise BudgetError(f"{assignment.policy.source}: {NO_ROOM}") from None

    def remove(self) -> None:
        """A policy stays on if the weights have no room without it."""
        for model in self.training.models:
            with suppress(torch.OutOfMemoryError):
                uninstall(model, self._regions_on(model))

    def report(self, *, counts_calls: bool) -> None:
        """Records what the regions have met, and warns of those that never ran."""
        policy, models = self.record.policy, self.training.models
        self.record.facts["notes"] = [
            note
            for model, notes in self._notes.items()
            for note in (*notes, *later_notes(model, self._regions_on(model)))
        ]
        for rule in (
            unmatched_rules(policy, models) if self.training.is_lenient and self.training.is_whole else ()
        ):
            self.record.warn(
                f"{policy.source}: rule '{rule.name}' matches only where no gradient has passed."
            )
        if away := held_bytes(self.training.others):
            self.record.inform(
                f"{format_size(away)} of the other models' weights have waited off the device since they "
                "were loaded, and come for each use."
            )
        groups = (group for each in self.training.optimizers for group in each.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        # A teacher or an average of the weights may lie inside the model, and is meant to be idle.
        training = [r for r in self.regions if any(id(p) in trained for p in r.module.parameters())]
        for note in idle_notes(training or self.regions) if counts_calls and not self.is_untried else ():
            if note.is_shortfall:
                self.record.warn(f"{self.record.policy.source}: {note}")
