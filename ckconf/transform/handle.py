"""Puts an assignment on a model, and takes it off."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ckconf import runtime
from ckconf._torch.modules import remove_forward_pre_hook
from ckconf.notes import Note, NoteKind
from ckconf.policy import Policy
from ckconf.transform.assignment import Assignment, counted
from ckconf.transform.decide import assign
from ckconf.transform.folding import summarize_names
from ckconf.transform.loading.arrivals import hand_over
from ckconf.transform.own_checkpointing import OwnCheckpointing, find_own_checkpointing, resume
from ckconf.transform.tree import build_tree, is_compiled

NO_ROOM = (
    "the weights that it leaves on the device do not fit there. Put `offload_weights` on more modules, and "
    "`offload_optimizer` too where they are trained."
)


class Handle:
    """A policy that is on a model. `print` explains it, with what its regions have met so far."""

    def __init__(self, model: nn.Module, assignment: Assignment, regions: list[runtime.Region]) -> None:
        self._model = model
        self._regions = regions
        self._assignment = assignment

    @property
    def policy(self) -> Policy:
        return self._assignment.policy

    @property
    def notes(self) -> tuple[Note, ...]:
        """Every way in which the policy has been found to do less than it says."""
        return (*self._assignment.notes, *later_notes(self._model, self._regions))

    def remove(self) -> None:
        """Undoes the `apply` that gave this handle. Whatever a later `apply` put on stays."""
        uninstall(self._model, self._regions)

    def __str__(self) -> str:
        lines = [
            str(self._assignment),
            *(f"  note: {note}" for note in later_notes(self._model, self._regions)),
        ]
        stores = {region.graphs for region in self._regions if region.spec.compile}
        if count := sum(each.count for each in stores):
            lines.append(
                f"  Compiled {counted(count, 'graph')} in {sum(each.seconds for each in stores):.0f} s."
            )
        if self._regions and not _are_live(self._model, self._regions):
            lines.append("  This policy is no longer on the model.")
        elif self._regions and not any(region.calls for region in self._regions):
            lines.append("  No region has run yet with gradients on, unless compiled.")
        return "\n".join(lines)

    __repr__ = __str__


def uninstall(model: nn.Module, regions: list[runtime.Region]) -> None:
    if _are_live(model, regions):
        runtime.remove(model, regions)
        covered = {each for region in runtime.regions(model) for each in region.module.modules()}
        resume(each for each in model.modules() if each not in covered)
        _outlast_resets(model)


def _are_live(model: nn.Module, regions: list[runtime.Region]) -> bool:
    return not set(regions).isdisjoint(runtime.regions(model))


def later_notes(model: nn.Module, regions: list[runtime.Region]) -> list[Note]:
    """Those that could not be known as the policy was put on."""
    own = _own_checkpointing(model)
    twice = Note(NoteKind.POLICY, f"{own}, so regions are recomputed twice. Turn it off.")
    return run_notes(regions, compiled=is_compiled(model)) + [twice] * bool(own.switches)


def run_notes(regions: list[runtime.Region], *, compiled: bool) -> list[Note]:
    """What the regions met, and which never ran although others did. Compiled calls go uncounted."""
    knows_idle = not compiled and any(region.calls for region in regions)
    return [*fallback_notes(regions), *(idle_notes(regions) if knows_idle else ())]


def fallback_notes(regions: list[runtime.Region]) -> list[Note]:
    """One note for each thing that a rule's regions have met, naming all that met it."""
    met = defaultdict(list)
    for region in regions:
        for notice in region.notices:
            met[region.spec.rule, notice].append(region.spec)
    return [
        Note(
            NoteKind.OPTIONAL if specs[0].optional else NoteKind.FALLBACK,
            f"{summarize_names(spec.path or 'the model' for spec in specs)} (rule '{rule}'): {message}",
        )
        for (rule, message), specs in met.items()
    ]


def idle_notes(regions: list[runtime.Region]) -> list[Note]:
    """One note for each rule that has regions which never ran.

    A rule that acts elsewhere is not at fault for a stack that the step leaves out, as a vision tower.
    """
    ran = [region.spec for region in regions if region.calls]
    active, stacks = {spec.rule for spec in ran}, {spec.path.rpartition(".")[0] for spec in ran}

    def is_excused(spec: runtime.RegionSpec) -> bool:
        stack, _, name = spec.path.rpartition(".")
        return spec.optional or (spec.rule in active and name.isdigit() and stack not in stacks)

    idle = defaultdict(list)
    for region in regions:
        if not region.calls and (region.spec.mode != "none" or region.spec.offload != "none"):
            idle[region.spec.rule].append(region.spec)
    return [
        Note(
            NoteKind.OPTIONAL if all(map(is_excused, specs)) else NoteKind.IDLE,
            f"rule '{rule}': {summarize_names(spec.path for spec in specs)} never ran with gradients on, so "
            "nothing is saved there."
            + " A trainer that chunks the loss itself, as TRL does, needs no such rule."
            * (specs[0].mode == "chunked_loss"),
        )
        for rule, specs in idle.items()
    ]


def install(
    model: nn.Module, assignment: Assignment, *, offload_dir: str | PathLike[str] | None = None
) -> Handle:
    """Replaces whatever policy is on the model."""
    try:
        regions = runtime.install(model, assignment.specs, offload_dir=_directory(offload_dir))
    except torch.OutOfMemoryError as error:
        error.add_note(f"{assignment.policy.source}: {NO_ROOM}")
        raise
    hand_over(model)
    resume(model.modules())
    _own_checkpointing(model).suspend()
    _outlast_resets(model)
    return Handle(model, assignment, regions)


def _outlast_resets(model: nn.Module) -> None:
    """Has each call of the model put back the wrappers that a library has taken off.

    With `use_kernels`, transformers sets `forward` anew at `train()` and `eval()`. accelerate and diffusers
    remove a hook by restoring the `forward` that they found, as diffusers does by itself after one call.
    """
    for module in model.modules():
        remove_forward_pre_hook(module, reinstate_wrappers)
    _hook_entrances(model)


@contextmanager
def outlasting_resets(model: nn.Module) -> Iterator[None]:
    """Likewise, for wrappers that are on the model only during the block."""
    hooks = _hook_entrances(model)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _hook_entrances(model: nn.Module) -> list[RemovableHandle]:
    has_kernels = any(vars(each).get("_use_kernels") for each in model.modules())
    if not ((has_kernels and runtime.regions(model)) or runtime.shadows_forwards(model)):
        return []
    entrances = dict.fromkeys(_entrances(model) + _entrances(build_tree(model).module))
    return [module.register_forward_pre_hook(reinstate_wrappers) for module in entrances]


def _entrances(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that can be called."""
    if type(model).forward is nn.Module.forward:
        return [each for child in model.children() for each in _entrances(child)]
    return [] if isinstance(model, torch.jit.ScriptModule) else [model]


def reinstate_wrappers(model: nn.Module, args: object) -> None:
    """A forward pre-hook. Saved models refer to it by this name."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        runtime.reinstate(model)


def _own_checkpointing(model: nn.Module) -> OwnCheckpointing:
    """What is on, and would recompute the model's regions a second time."""
    root = build_tree(model)
    recomputed = {region.module for region in runtime.regions(model) if region.spec.mode != "none"}
    return find_own_checkpointing(root, {node for node in root.walk() if node.module in recomputed})


@contextmanager
def applied(
    model: nn.Module, policy: Policy | None, *, offload_dir: str | PathLike[str] | None = None
) -> Iterator[list[runtime.Region]]:
    """The policy stands in for the model's own during the block; `None` leaves the model as it is."""
    if policy is None:
        yield runtime.regions(model)
        return
    assignment = assign(model, policy)
    with (
        assignment.own_checkpointing.off(),
        runtime.installed(model, assignment.specs, offload_dir=_directory(offload_dir)) as regions,
        outlasting_resets(model),
    ):
        yield regions


def _directory(path: str | PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path)
