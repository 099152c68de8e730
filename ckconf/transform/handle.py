"""Puts an assignment on a model, and takes it off."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from torch import nn

from ckconf import runtime
from ckconf.policy import Policy
from ckconf.transform.assignment import Assignment
from ckconf.transform.decide import assign
from ckconf.transform.folding import summarize_names


class Handle:
    """A policy that is on a model. `print` explains it, with what its regions have met so far."""

    def __init__(self, model: nn.Module, assignment: Assignment, regions: list[runtime.Region]) -> None:
        self._model = model
        self._regions = regions
        self.assignment = assignment

    @property
    def policy(self) -> Policy:
        return self.assignment.policy

    @property
    def notes(self) -> tuple[str, ...]:
        """Every way in which the policy has been found to do less than it says."""
        return (*self.assignment.notes, *run_notes(self._regions))

    def remove(self) -> None:
        """Undoes the `apply` that gave this handle. Whatever a later `apply` put on stays."""
        if live := self._live_regions():
            others = {r.module: r.spec for r in runtime.regions(self._model) if r not in live}
            runtime.install(self._model, others)

    def _live_regions(self) -> set[runtime.Region]:
        return set(self._regions) & set(runtime.regions(self._model))

    def __str__(self) -> str:
        lines = [str(self.assignment), *(f"  note: {note}" for note in run_notes(self._regions))]
        if self._regions and not self._live_regions():
            lines.append("  This policy is no longer on the model.")
        elif self._regions and not any(region.calls for region in self._regions):
            lines.append("  No region has run yet with gradients on.")
        return "\n".join(lines)

    __repr__ = __str__


def run_notes(regions: list[runtime.Region]) -> list[str]:
    """What the regions met while running, and which never ran although others did."""
    notices = dict.fromkeys(notice for region in regions for notice in region.notices)
    return [*notices, *(idle_notes(regions) if any(region.calls for region in regions) else ())]


def idle_notes(regions: list[runtime.Region]) -> list[str]:
    idle = defaultdict(list)
    for region in regions:
        if not region.calls:
            idle[region.spec.rule].append(region.spec.path)
    return [
        f"rule '{rule}': {summarize_names(paths)} never ran with gradients on, so nothing is saved there."
        for rule, paths in idle.items()
    ]


def install(
    model: nn.Module, assignment: Assignment, *, offload_dir: str | PathLike[str] | None = None
) -> Handle:
    """Replaces whatever policy is on the model."""
    regions = runtime.install(model, assignment.specs, offload_dir=_directory(offload_dir))
    return Handle(model, assignment, regions)


@contextmanager
def applied(
    model: nn.Module, policy: Policy | None, *, offload_dir: str | PathLike[str] | None = None
) -> Iterator[list[runtime.Region]]:
    """The policy stands in for the model's own during the block; `None` leaves the model as it is."""
    if policy is None:
        yield runtime.regions(model)
        return
    specs = assign(model, policy).specs
    with runtime.installed(model, specs, offload_dir=_directory(offload_dir)) as regions:
        yield regions


def _directory(path: str | PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)
