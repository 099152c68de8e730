"""`apply`, which joins a policy's loading, validation and wrapping."""

import warnings
from os import PathLike

from torch import nn

from ckconf.errors import CkconfError, CkconfWarning
from ckconf.memory import Limits, Step, Validation, validate
from ckconf.memory.step import check_arguments
from ckconf.notes import NoteKind
from ckconf.policy import Policy, PolicyLike, load_policy
from ckconf.runtime.residency.offloaded.placing import kept_weights
from ckconf.transform import Assignment, Handle, assign, install, summarize_names


def apply(
    model: nn.Module,
    policy: PolicyLike | None,
    *,
    step: Step | None = None,
    offload_dir: str | PathLike[str] | None = None,
) -> Handle:
    """Puts a policy on the model, in place of any earlier one. If it raises, the model is as it was.

    `policy` is whatever `load_policy` takes, or None to leave the model as it is. With a `step`, the policy's
    `budget`, `fits` and `min_saving` are enforced by estimate; without one a warning calls them unchecked.
    `offload: disk` writes to a private folder under `offload_dir`, by default the system's temporary one.
    """
    if policy is None:
        return Handle(model, assign(model, Policy()), regions=[])
    assignment = assign(model, load_policy(policy))
    # Warnings may be set to raise, so they all come before the model changes.
    announce(assignment)
    _announce_kept_weights(model, assignment)
    if step is not None:
        with assignment.own_checkpointing.off():
            validation = enforce_limits(model, step, assignment.policy)
        for note in validation.estimate.advice if validation else ():
            if note.kind is NoteKind.IDLE:
                warnings.warn(f"{assignment.policy.source}: {note}", CkconfWarning, stacklevel=2)
    elif limits := Limits(assignment.policy).stated:
        warnings.warn(
            f"{assignment.policy.source}: unchecked: {limits}. Checking needs a batch: "
            "pass step=ckconf.Step(batch, loss).",
            CkconfWarning,
            stacklevel=2,
        )
    return install(model, assignment, offload_dir=offload_dir)


def announce(assignment: Assignment) -> None:
    for warning in assignment.warnings:
        warnings.warn(f"{assignment.policy.source}: {warning}", CkconfWarning, stacklevel=3)


def _announce_kept_weights(model: nn.Module, assignment: Assignment) -> None:
    going = {
        id(weight)
        for module, spec in assignment.specs.items()
        if spec.offload_weights != "none"
        for weight in module.parameters()
        if not weight.requires_grad or spec.offload_optimizer != "none"
    }
    if going and (names := [name for name, each in kept_weights(model).items() if id(each) in going]):
        warnings.warn(
            f"{assignment.policy.source}: `offload_weights` cannot move {summarize_names(names)}, whose "
            "memory is shared with a larger buffer, a trained tensor, another process or an array outside "
            "the model. Delete or clone that before `apply`.",
            CkconfWarning,
            stacklevel=3,
        )


def enforce_limits(model: nn.Module, step: Step, policy: Policy, *, ddp_ranks: int = 1) -> Validation | None:
    """Validates by estimate. A model that cannot be estimated may still train, if no limit depends on it."""
    check_arguments(model, step)
    try:
        return validate(model, step, policy, world_size=ddp_ranks, parallel="ddp" if ddp_ranks > 1 else None)
    except CkconfError as error:
        if type(error) is not CkconfError or Limits(policy).stated:
            raise
        warnings.warn(f"{policy.source}: its saving is unchecked. {error}", CkconfWarning, stacklevel=3)
        return None
