"""What the callbacks share: apply a policy as training starts, and validate it as batches arrive."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from ckconf import runtime
from ckconf.api import announce, enforce_limits, stated_limits
from ckconf.errors import CkconfError, CkconfWarning
from ckconf.memory import Step, check_measurement, measure
from ckconf.memory.state import Holdings
from ckconf.policy import Policy, PolicyLike, load_policy
from ckconf.transform import Handle, assign, idle_notes, install, is_compiled


class SkippedBatch(CkconfError):
    """Raised by a step's loss where the trainer would not train on the batch."""


class Supervisor:
    def __init__(
        self, policy: PolicyLike | None, step: Step | None, offload_dir: str | PathLike[str] | None
    ) -> None:
        if step is not None and not isinstance(step, Step):
            raise CkconfError(f"step must be a ckconf.Step(batch, loss), not {type(step).__name__}.")
        self._has_policy = policy is not None
        self.policy = Policy() if policy is None else load_policy(policy)
        self.handle: Handle | None = None
        self._worst_case = step
        self._offload_dir = offload_dir
        self._ddp_ranks = 1
        self._largest: dict[str | int, int] = {}
        self.wants_batches = False

    def start(self, model: nn.Module, *, ddp_ranks: int = 1, obstacle: str | None = None) -> None:
        """`obstacle` is why the trainer's step cannot be estimated, if it cannot."""
        if not self._has_policy:
            return
        assignment = assign(model, self.policy)
        announce(assignment)
        self.handle = install(model, assignment, offload_dir=self._offload_dir)
        self._ddp_ranks, self._largest = ddp_ranks, {}
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            obstacle = "no estimate follows FSDP1; it does follow FSDP2"
        self.wants_batches = obstacle is None and self._worst_case is None
        if obstacle is not None:
            if limits := stated_limits(self.policy):
                self.warn(f"unchecked: {limits}, because {obstacle}.")
        elif self._worst_case is not None:
            self._validate(model, self._worst_case, first=True)

    def is_due(self, batch: Any) -> bool:
        """Whether this is the first batch, or larger in some way than all before it."""
        return self.wants_batches and bool(self._new_records(batch))

    def validate_batch(self, model: nn.Module, step: Step) -> None:
        self.wants_batches = False  # the estimate calls the model too
        # A third forward peaks no higher than the second.
        step = replace(step, accumulate=min(step.accumulate, 2))
        try:
            self._validate(model, step, first=not self._largest)
        except SkippedBatch:
            self.wants_batches = True
            return
        self._largest |= self._new_records(step.batch)
        self.wants_batches = bool(stated_limits(self.policy))

    def _new_records(self, batch: Any) -> dict[str | int, int]:
        return {key: extent for key, extent in _extents(batch).items() if extent > self._largest.get(key, -1)}

    def report_idle_regions(self, model: nn.Module) -> None:
        if not is_compiled(model):  # compiled code counts no calls
            for note in idle_notes(runtime.regions(model)):
                self.warn(note)

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.policy.source}: {message}", CkconfWarning, stacklevel=3)

    def _validate(self, model: nn.Module, step: Step, *, first: bool) -> None:
        try:
            validation = enforce_limits(model, step, self.policy, ddp_ranks=self._ddp_ranks)
            if validation and first and self.policy.validate.tolerance is not None:
                self._check_tolerance(
                    model, step, validation.estimate.peak_bytes, validation.estimate.world_size
                )
        except CkconfError as error:
            if self.handle and not isinstance(error, SkippedBatch):
                self.handle.remove()
            raise

    def _check_tolerance(self, model: nn.Module, step: Step, estimated_bytes: int, ranks: int) -> None:
        if ranks > 1:
            self.warn(
                "unchecked: validate.tolerance, because a trial step would run collectives out of turn."
            )
        else:
            check_measurement(self.policy, estimated_bytes, measure(model, step).peak_bytes)


def _extents(batch: Any) -> dict[str | int, int]:
    """The count of elements, and each dimension's greatest length: fewer but longer rows can cost more."""
    tensors = Holdings(batch).tensors
    extents: dict[str | int, int] = {"elements": sum(tensor.numel() for tensor in tensors)}
    for tensor in tensors:
        for dimension, length in enumerate(() if tensor.is_nested else tensor.shape):
            extents[dimension] = max(extents.get(dimension, 0), length)
    return extents


def optimizer_like(
    optimizer: torch.optim.Optimizer, model: nn.Module
) -> Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]:
    """For `Step`: builds an optimizer with the class, groups and settings of the trainer's own."""
    places = {id(p): place for place, p in enumerate(p for p in model.parameters() if p.requires_grad)}
    groups = [
        {**group, "params": [places[id(p)] for p in group["params"] if id(p) in places]}
        for group in optimizer.param_groups
    ]
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {key: value for key, value in optimizer.defaults.items() if key in accepted}

    def build(trainable: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        parameters = list(trainable)
        rebuilt = [{**group, "params": [parameters[place] for place in group["params"]]} for group in groups]
        for group in rebuilt:
            group.pop("param_names", None)
        return type(optimizer)(rebuilt, **settings)

    return build
