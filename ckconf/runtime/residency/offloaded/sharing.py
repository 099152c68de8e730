"""Which tensors share bytes, inside a model or anywhere else. They move together or not at all."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.optimizers import is_held_by_autograd
from ckconf._torch.tensors import has_storage, hidden_from_modes, is_fake, tensors_sharing
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import view
from ckconf.runtime.residency.offloaded.finding import is_movable
from ckconf.runtime.residency.offloaded.pager import Part
from ckconf.runtime.residency.offloaded.tensor import Offloaded, has_no_data, part_of

_ALIGNMENT = 256  # kernels choose their code path, and so their rounding, by a pointer's alignment


@dataclass(eq=False)
class Extent:
    """A run of bytes in one storage, and the tensors that overlap there."""

    start: int
    stop: int
    tensors: list[Tensor] = field(default_factory=list)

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
    for tensor, storage in _others_in(set(by_storage), {id(t) for extent in real for t in extent.tensors}):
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
    # The tensor behind `numpy()` owns the array's memory, and marks it as fixed in size.
    is_plain = type(alias) is Tensor and (alias.is_cuda or alias.untyped_storage().resizable())
    return (
        alias.is_leaf
        and (is_plain or isinstance(alias, nn.Parameter))
        and is_movable(alias)
        and extent.start <= layout.start
        and layout.stop <= extent.stop
    )


def add_followers(extents: Sequence[Extent]) -> None:
    for extent, aliases in aliases_of(extents).items():
        extent.tensors += [each for each in aliases if can_follow(each, extent)]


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
