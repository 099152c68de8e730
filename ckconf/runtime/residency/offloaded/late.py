"""Weights that are frozen, made or replaced after the policy has gone on."""

import gc
from collections.abc import Iterable
from functools import cache

from torch import Tensor, nn, optim
from torch.nn.modules.module import register_module_parameter_registration_hook

from ckconf._torch.optimizers import has_ranks, hooks_after_accumulation, is_held_by_autograd
from ckconf._torch.tensors import is_fake, tensors_sharing
from ckconf.runtime.residency.offloaded.finding import offloaded_weights, tensors_of
from ckconf.runtime.residency.offloaded.host import Host
from ckconf.runtime.residency.offloaded.moving import offload
from ckconf.runtime.residency.offloaded.pager import Pager, is_any_running
from ckconf.runtime.residency.offloaded.sharing import (
    aliases_of,
    can_follow,
    extents_of,
    is_between_processes,
    is_kept,
    is_marked_kept,
)
from ckconf.runtime.residency.offloaded.tensor import Offloaded, part_of


def take_late_weights(parameters: Iterable[Tensor], pager: Pager) -> None:
    """Call before a module's first forward, and again once `pager.replacements` has moved."""
    weights = [each for each in map(tensors_of, parameters) if _is_free(each) or _is_scattered(each, pager)]
    paused = {id(each[0]) for each in weights if not each[0].requires_grad} & pager.trained_at_first
    paused &= _in_optimizers() if paused else set()
    offload([each for each in weights if id(each[0]) not in paused and not is_paused(each[0])], pager)


def is_paused(parameter: Tensor) -> bool:
    """Whether it is frozen on the device while DDP holds it, as under peft's `disable_adapter`."""
    is_frozen_here = not (parameter.requires_grad or isinstance(parameter, Offloaded))
    return is_frozen_here and has_ranks() and is_held_by_autograd(parameter)


def _in_optimizers() -> set[int]:
    """Nothing leads from a parameter to its optimizer, which may not have stepped yet."""
    found = (each for each in gc.get_objects() if issubclass(type(each), optim.Optimizer))
    groups = (group for each in found for group in vars(each).get("param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}


def note_block(module: nn.Module, pager: Pager) -> None:
    """The pager's window is to hold the weights of this module."""
    parts = [part_of(tensors[0]) for tensors in offloaded_weights(module)]
    pager.note_block(id(module), [part.weight for part in parts if part.pager is pager])


@cache
def follow_replacements() -> None:
    """From now on, a parameter that takes an offloaded one's place is offloaded too.

    peft merges adapters into quantized weights that way, and the results would otherwise fill the device.
    """
    register_module_parameter_registration_hook(_on_replacement)


def _on_replacement(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    old = getattr(module, name, None)
    if not isinstance(old, nn.Parameter) or type(old) is nn.Parameter or parameter is None:
        return
    if (part := next((each.part for each in tensors_of(old) if isinstance(each, Offloaded)), None)) is None:
        return
    part.pager.replacements += 1
    if part.is_fake or is_fake(parameter) or is_any_running():
        return
    if parameter.requires_grad and (not _trains_off_device(old) or is_held_by_autograd(parameter)):
        return
    tensors = tensors_of(parameter)
    if _is_free(tensors):
        offload([tensors], part.pager)
    elif tensors and type(parameter) is nn.Parameter:
        # As under `load_state_dict(assign=True)`, whose dict follows. Another parameter may be meant to stay.
        (extent,) = extents_of(tensors)
        aliases = aliases_of([extent]).get(extent, [])
        if aliases and all(type(each) is Tensor for each in aliases) and not is_kept(extent, aliases):
            offload([tensors + [each for each in aliases if can_follow(each, extent)]], part.pager)


def _trains_off_device(parameter: Tensor) -> bool:
    """Whether it is trained, and has the hook of `offload_optimizer`."""
    hooks = hooks_after_accumulation(parameter).values()
    return parameter.requires_grad and any(isinstance(getattr(each, "host", None), Host) for each in hooks)


def _is_free(tensors: list[Tensor]) -> bool:
    """Whether they are plain, and no other tensor lies in their memory. That one might be trained."""
    if not tensors or any(isinstance(tensor, Offloaded) or is_marked_kept(tensor) for tensor in tensors):
        return False
    if any(map(is_between_processes, tensors)):
        return False
    storages = [tensor.untyped_storage() for tensor in tensors]
    return all(tensors_sharing(each) <= sum(other is each for other in storages) for each in storages)


def _is_scattered(tensors: list[Tensor], pager: Pager) -> bool:
    """Whether a move to another device has left a quantized weight's parts to be paged one by one."""
    parts = [tensor.part for tensor in tensors if isinstance(tensor, Offloaded)]
    return len(parts) == len(tensors) and len({part.weight for part in parts if part.pager is pager}) > 1
