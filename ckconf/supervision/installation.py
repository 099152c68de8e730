"""A run's policy on its models."""

from contextlib import suppress
from os import PathLike

import torch
from torch import nn

from ckconf import runtime
from ckconf.errors import BudgetError
from ckconf.notes import NoteKind
from ckconf.policy import format_size
from ckconf.report.documents import assignment_document
from ckconf.supervision.record import Record
from ckconf.supervision.training import Training
from ckconf.transform import Assignment, Handle, idle_notes, install
from ckconf.transform.handle import NO_ROOM
from ckconf.transform.loading.held import held_bytes


class Installation:
    def __init__(self, training: Training, record: Record, offload_dir: str | PathLike[str] | None) -> None:
        self.training, self.record, self._offload_dir = training, record, offload_dir
        self.handles: dict[nn.Module, Handle] = {}
        self.replaced: list[tuple[nn.Module, str]] = []  # the switches of the models' own checkpointing

    @property
    def regions(self) -> list[runtime.Region]:
        return [region for model in self.training.models for region in runtime.regions(model)]

    def apply(self, models: list[nn.Module], *, awaits_plan: bool = False) -> None:
        """Puts the record's policy on these of the training's models.

        With `awaits_plan`, an empty policy does not bring in the weights that had no room at loading.
        """
        record, training, had_replaced = self.record, self.training, bool(self.replaced)
        assignments = training.assignments(record.policy)
        for model, assignment in zip(training.models, assignments, strict=True):
            if model in models:
                for note in () if training.is_own else assignment.warnings:
                    if note.kind is not NoteKind.REPLACED:  # trainers turn their own on by default
                        record.warn(f"{record.policy.source}: {note}")
                if awaits_plan and not assignment.specs and held_bytes([model]):
                    self.handles[model] = Handle(model, assignment, regions=[])
                else:
                    self.handles[model] = self._install(model, assignment)
                self.replaced += assignment.own_checkpointing.switches
        if self.replaced and not (had_replaced or training.is_own):
            record.inform("the policy takes the place of the model's own checkpointing.")
        record.facts |= {
            "model": " and ".join(training.named_models),
            **assignment_document(*assignments, policy=record.policy),
            "policy_yaml": record.policy.to_yaml(),
            "regions": sum(len(each.specs) for each in assignments),
            "other_models_bytes": training.bytes_of(training.others),
        }

    def _install(self, model: nn.Module, assignment: Assignment) -> Handle:
        try:
            return install(model, assignment, offload_dir=self._offload_dir)
        except torch.OutOfMemoryError:
            raise BudgetError(f"{assignment.policy.source}: {NO_ROOM}") from None

    def remove(self) -> None:
        """A policy stays on if the weights have no room without it."""
        for handle in self.handles.values():
            with suppress(torch.OutOfMemoryError):
                handle.remove()

    def report(self, *, counts_calls: bool) -> None:
        """Records what the regions have met, and warns of those that never ran."""
        self.record.facts["notes"] = [note for handle in self.handles.values() for note in handle.notes]
        if away := held_bytes(self.training.others):
            self.record.inform(
                f"{format_size(away)} of the other models' weights have waited off the device since they "
                "were loaded, and come for each use."
            )
        groups = (group for each in self.training.optimizers for group in each.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        # A teacher or an average of the weights may lie inside the model, and is meant to be idle.
        training = [r for r in self.regions if any(id(p) in trained for p in r.module.parameters())]
        for note in idle_notes(training or self.regions) if counts_calls else ():
            if note.is_shortfall:
                self.record.warn(f"{self.record.policy.source}: {note}")
