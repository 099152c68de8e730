"""Which tensors share bytes, inside a model or anywhere else. They move together or not at all."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.optimizers import is_held_by_autograd
from ckconf._torch.tensors import base_of, has_storage, hidden_from_modes, is_fake, tensors_sharing
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import view
from ckconf.runtime.residency.offloaded.finding import is_movable, tensors_of
from ckconf.runtime.residency.offloaded.pager import Part
from ckconf.runtime.residency.offloaded.tensor import Offloaded, has_no_data, part_of

_ALIGNMENT = 256  # kernels choose their code path, and so their rounding, by a pointer's alignment
_KEPT = "_ckconf_kept"
_FEW = 32  # `gc.get_referrers` compares every reference with each of its arguments


@dataclass(eq=False)
class Extent:
    """A run of bytes in one storage, and the tensors that overlap there."""

    start: int
    stop: int
    tensors: list[Tensor] = field(default_factory=list)
    behind_arrays: set[int] = field(default_factory=set)  # the ids of such aliases, from `aliases_of`

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def bytes(self) -> Tensor:
        tensor = self.tensors[0]
        if isinstance(tensor, Offloaded):
            return part_of(tensor).on_host()
        layout = Layout((self.nbytes,), (1,), self.start, torch.uint8, tensor.device)
        return (
            view(layout, tensor, tensor.untyped_storage())
            if is_fake(tensor)
            else layout.on(tensor.untyped_storage())
        )


def extents_of(tensors: Iterable[Tensor]) -> list[Extent]:
    """Weights that were mapped from one checkpoint, or cut from one buffer, share a storage but no bytes."""
    sharing: defaultdict[Any, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        sharing[part_of(tensor) if isinstance(tensor, Offloaded) else tensor.untyped_storage()][
            id(tensor)
        ] = tensor
    extents = []
    for storage, members in sharing.items():
        if isinstance(storage, Part):
            extents.append(Extent(0, storage.nbytes, list(members.values())))
            continue
        stop = 0
        for layout, tensor in sorted(
            ((Layout.of(t), t) for t in members.values()), key=lambda pair: pair[0].start
        ):
            if layout.start >= stop:
                extents.append(Extent(layout.start - layout.start % _ALIGNMENT, 0))
            extents[-1].stop = stop = max(stop, layout.stop)
            extents[-1].tensors.append(tensor)
    return extents


def aliases_of(extents: Sequence[Extent]) -> dict[Extent, list[Tensor]]:
    """The other tensors that the program has in each extent's bytes. Those of a graph are left out."""
    real = [extent for extent in extents if not has_no_data(extent.tensors[0])]
    by_storage = defaultdict(list)
    for extent in real:
        first = extent.tensors[0]
        for storage in first.part.shells if isinstance(first, Offloaded) else [first.untyped_storage()]:
            by_storage[storage].append(extent)
    starts = {extent: min(Layout.of(each).start for each in extent.tensors) for extent in real}
    found = defaultdict(list)
    others = _others_in(set(by_storage), {id(t) for extent in real for t in extent.tensors})
    behind_arrays = _behind_arrays([tensor for tensor, _ in others])
    for extent in real:
        extent.behind_arrays = behind_arrays
    for tensor, storage in others:
        if tensor.is_leaf or not is_held_by_autograd(tensor):
            layout = Layout.of(tensor)
            for extent in by_storage[storage]:
                if isinstance(tensor, Offloaded) or (
                    layout.start < extent.stop and starts[extent] < layout.stop
                ):
                    found[extent].append(tensor)
    return found


def can_follow(alias: Tensor, extent: Extent) -> bool:
    """Whether it can be given the extent's next memory."""
    if isinstance(extent.tensors[0], Offloaded):
        return isinstance(alias, Offloaded) and alias.is_leaf
    layout = Layout.of(alias)
    is_plain = type(alias) is Tensor and id(alias) not in extent.behind_arrays
    return (
        alias.is_leaf
        and (is_plain or isinstance(alias, nn.Parameter))
        and is_movable(alias)
        and extent.start <= layout.start
        and layout.stop <= extent.stop
    )


def is_kept(extent: Extent, outside: list[Tensor]) -> bool:
    """By one of its aliases, or by another process."""
    bases = {id(base_of(each)) for each in extent.tensors}  # only held by the quantized parts cut from them
    return is_between_processes(extent.tensors[0]) or any(
        each.requires_grad or not can_follow(each, extent) for each in outside if id(each) not in bases
    )


def is_between_processes(tensor: Tensor) -> bool:
    """As after `share_memory_`."""
    is_plain = not (isinstance(tensor, Offloaded) or is_fake(tensor))
    return is_plain and tensor.is_cpu and tensor.untyped_storage().is_shared()


def mark_kept(weight: Tensor) -> None:
    """For an estimate's copy of a weight that `is_kept`. The copy has no such alias."""
    for each in (weight, *tensors_of(weight)):
        vars(each)[_KEPT] = True


def is_marked_kept(tensor: Tensor) -> bool:
    return _KEPT in vars(tensor)


def add_followers(extents: Sequence[Extent]) -> None:
    for extent, aliases in aliases_of(extents).items():
        extent.tensors += [each for each in aliases if can_follow(each, extent)]


def _behind_arrays(tensors: list[Tensor]) -> set[int]:
    """The ids of those that may own the memory of an array from `numpy()`, which marks it as fixed in size.

    So is what was read from a checkpoint. But only its array refers to such a tensor, and never a dict.
    """
    plain = (each for each in tensors if type(each) is Tensor and each.is_cpu)
    fixed = [each for each in plain if not each.untyped_storage().resizable()]
    if not (ids := set(map(id, fixed))):
        return ids
    holders = gc.get_referrers(*fixed) if len(fixed) <= _FEW else gc.get_objects()
    in_dicts: set[int] = set()
    for each in holders:
        if issubclass(type(each), dict):
            in_dicts |= ids.intersection(map(id, dict.values(each)))
    return ids - in_dicts - {id(base_of(each)) for each in fixed if id(each) in in_dicts}


def _others_in(storages: set[Any], known: set[int]) -> list[tuple[Tensor, Any]]:
    """Nothing leads from a storage to its tensors. It counts them, so the search is rare and ends early."""
    missing = sum(map(tensors_sharing, storages)) - len(known)
    found: dict[int, tuple[Tensor, Any]] = {}
    for generation in range(3):
        if len(found) >= missing:
            break
        tensors = [each for each in gc.get_objects(generation) if issubclass(type(each), Tensor)]
        with hidden_from_modes():
            for each in tensors:
                if id(each) in known or is_fake(each) or each.is_nested or each.layout is not torch.strided:
                    continue
                if has_storage(each) and (storage := Tensor.untyped_storage(each)) in storages:
                    found[id(each)] = each, storage
    return list(found.values())
