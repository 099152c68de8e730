"""A run's policy on its models."""

from os import PathLike

from torch import nn

from ckconf import runtime
from ckconf.notes import NoteKind
from ckconf.report.documents import assignment_document
from ckconf.supervision.record import Record
from ckconf.supervision.training import Training
from ckconf.transform import Handle, idle_notes, install


class Installation:
    def __init__(self, training: Training, record: Record, offload_dir: str | PathLike[str] | None) -> None:
        self.training, self.record, self._offload_dir = training, record, offload_dir
        self.handles: dict[nn.Module, Handle] = {}
        self.replaced: list[tuple[nn.Module, str]] = []  # the switches of the models' own checkpointing

    @property
    def regions(self) -> list[runtime.Region]:
        return [region for model in self.training.models for region in runtime.regions(model)]

    def apply(self, models: list[nn.Module]) -> None:
        """Puts the record's policy on these of the training's models."""
        record, training, had_replaced = self.record, self.training, bool(self.replaced)
        assignments = training.assignments(record.policy)
        for model, assignment in zip(training.models, assignments, strict=True):
            if model in models:
                for note in () if training.is_own else assignment.warnings:
                    if note.kind is not NoteKind.REPLACED:  # trainers turn their own on by default
                        record.warn(f"{record.policy.source}: {note}")
                self.handles[model] = install(model, assignment, offload_dir=self._offload_dir)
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

    def remove(self) -> None:
        for handle in self.handles.values():
            handle.remove()

    def report(self, *, counts_calls: bool) -> None:
        """Records what the regions have met, and warns of those that never ran."""
        self.record.facts["notes"] = [note for handle in self.handles.values() for note in handle.notes]
        groups = (group for each in self.training.optimizers for group in each.param_groups)
        trained = {id(parameter) for group in groups for parameter in group["params"]}
        # A teacher or an average of the weights may lie inside the model, and is meant to be idle.
        training = [r for r in self.regions if any(id(p) in trained for p in r.module.parameters())]
        for note in idle_notes(training or self.regions) if counts_calls else ():
            if note.is_shortfall:
                self.record.warn(f"{self.record.policy.source}: {note}")
