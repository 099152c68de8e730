"""Puts a model's weights where its regions want them."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.tensors import is_fake
from ckconf.errors import CkconfError
from ckconf.runtime.residency.offloaded.finding import held_by, is_movable, offloaded_weights, tensors_of
from ckconf.runtime.residency.offloaded.late import follow_replacements, is_paused
from ckconf.runtime.residency.offloaded.moving import bring_back, offload
from ckconf.runtime.residency.offloaded.pager import Pager
from ckconf.runtime.residency.offloaded.sharing import aliases_of, extents_of, is_kept, is_marked_kept
from ckconf.runtime.residency.offloaded.tensor import Offloaded, part_of

Placement = dict[Pager, list[list[Tensor]]]  # each pager's weights
_NONE: Mapping[Tensor, Pager] = MappingProxyType({})


def placement_of(model: nn.Module) -> Placement:
    """Where the model's offloaded weights are now."""
    found = defaultdict(list)
    for tensors in offloaded_weights(model):
        found[part_of(tensors[0]).pager].append(tensors)
    return found


def wanted_placement(
    model: nn.Module, pagers: Mapping[nn.Module, Pager], trained: Mapping[Tensor, Pager] = _NONE
) -> Placement:
    """The frozen parameters inside each module go to its pager, the innermost if there are several.

    `trained` has the pagers of the trained parameters that are to go too.
    """
    if not pagers:
        return {}
    wanted: dict[int, tuple[Pager, list[Tensor]]] = {}
    for module in filter(pagers.__contains__, model.modules()):
        for parameter in module.parameters():
            pager = trained.get(parameter) if parameter.requires_grad else pagers[module]
            if pager is None:
                pagers[module].trained_at_first.add(id(parameter))
            elif not (is_paused(parameter) or is_marked_kept(parameter)) and (
                tensors := tensors_of(parameter)
            ):
                wanted[id(parameter)] = pager, tensors
    owners = {id(tensor): key for key, (_, tensors) in wanted.items() for tensor in tensors}
    others = _tensors_in(model)
    # A weight stays if it shares its bytes with a buffer, or with what is trained on the device. Any other
    # alias goes with it.
    fixed = {id(each) for each in others if each.requires_grad and id(each) not in wanted}
    fixed |= {id(each) for each in model.buffers()}
    candidates = [*(tensor for _, tensors in wanted.values() for tensor in tensors), *others]
    extents = extents_of(each for each in candidates if isinstance(each, Offloaded) or is_movable(each))
    outside = aliases_of([each for each in extents if not isinstance(each.tensors[0], Offloaded)])
    for extent in extents:
        keys = [owners[id(each)] for each in extent.tensors if id(each) in owners]
        if not fixed.isdisjoint(map(id, extent.tensors)) or is_kept(extent, outside.get(extent, [])):
            for key in keys:
                wanted.pop(key, None)
        elif keys and keys[0] in wanted:
            wanted[keys[0]][1].extend(each for each in extent.tensors if id(each) not in owners)
    placement = defaultdict(list)
    for pager, tensors in wanted.values():
        placement[pager].append(tensors)
    return placement


def kept_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that cannot leave, since a tensor, an array or a process outside shares their memory."""
    weights = dict(model.named_parameters())
    tensors = [*(each for weight in weights.values() for each in tensors_of(weight)), *_tensors_in(model)]
    extents = extents_of(each for each in tensors if not isinstance(each, Offloaded) and is_movable(each))
    found = aliases_of(extents)
    kept = {id(t) for extent in extents if is_kept(extent, found.get(extent, [])) for t in extent.tensors}
    return {name: each for name, each in weights.items() if not kept.isdisjoint(map(id, tensors_of(each)))}


def _tensors_in(model: nn.Module) -> list[Tensor]:
    state = [each for each in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(each)]
    return [*state, *(tensor for module in model.modules() for tensor in held_by(module, 1))]


def place(model: nn.Module, placement: Placement) -> None:
    """Offload these weights, and bring back the model's others. After a failure they are where they were."""
    before = placement_of(model)
    try:
        _place(model, placement)
    except BaseException:
        with suppress(CkconfError, torch.OutOfMemoryError):  # the weights are whole wherever they are
            _place(model, before)
        raise


def _place(model: nn.Module, placement: Placement) -> None:
    for pager, weights in placement.items():
        offload(weights, pager)
        if any(not part.is_fake for part in pager.parts):
            follow_replacements()
    away = {id(tensor) for weights in placement.values() for tensors in weights for tensor in tensors}
    bring_back(tensor for tensors in offloaded_weights(model) for tensor in tensors if id(tensor) not in away)


class _SavedWeights(list[list[Tensor]]):
    """A parameter that shares a weight's memory must have been unpickled before the weight moves."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        found = aliases_of(extents_of(each for tensors in self for each in tensors))
        tied = [[each] for some in found.values() for each in some if isinstance(each, nn.Parameter)]
        return list, ([*self, *tied],)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[list[Tensor]]:
        return [copy.deepcopy(each, memo) for each in self]


def saved_weights(module: nn.Module, pager: Pager) -> list[tuple[Tensor, list[list[Tensor]]]]:
    """For a pickle, in which they are plain CPU tensors: the module's weights, after a marker of each device.

    `torch.load` puts the marker where `map_location` says, and `load_weights` follows it.
    """
    by_device: defaultdict[torch.device, list[list[Tensor]]] = defaultdict(_SavedWeights)
    for tensors in placement_of(module).get(pager, ()):
        by_device[tensors[0].device].append(tensors)
    return [(torch.empty(0, device=device), weights) for device, weights in by_device.items()]


def load_weights(saved: Iterable[tuple[Tensor, list[list[Tensor]]]], pager: Pager) -> None:
    for marker, weights in saved:
        plain = [tensors for tensors in weights if all(is_movable(t) and not is_fake(t) for t in tensors)]
        offload(plain, pager, device=marker.device)
