"""Turns tensors into offloaded ones and back. Each stays the object that it was."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ckconf._torch.autograd import node_has_hooks
from ckconf._torch.optimizers import is_held_by_autograd, renew_reducers
from ckconf._torch.swapping import PARAMETER_MARK, become
from ckconf._torch.tensors import is_fake
from ckconf.errors import CkconfError
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import view
from ckconf.runtime.residency.offloaded.finding import is_movable, scales_of
from ckconf.runtime.residency.offloaded.pager import Pager, Part, Weight
from ckconf.runtime.residency.offloaded.tensor import (
    Offloaded,
    class_for,
    has_no_data,
    make_plain,
    offloaded_tensor,
    part_of,
    set_data,
)
from ckconf.runtime.tensors import unseen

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


class _Move(NamedTuple):
    source: Tensor  # has the values
    target: Tensor  # is to have them, offloaded
    weight: Weight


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


def offload(
    weights: Sequence[Sequence[Tensor]],
    pager: Pager,
    *,
    device: torch.device | None = None,
    expected: int = 0,
) -> None:
    """Hand tensors to `pager`, each inner sequence as one weight. Either all of them move or none does.

    They may be plain or offloaded already. With `device`, they are on that from now on, without having had to
    fit there. `expected` is how many more bytes later calls will bring, which helps to pack pinned memory.
    """
    groups = [(Weight(), tensors) for tensors in weights]
    _carry_out(
        [_Move(each, each, weight) for weight, tensors in groups for each in tensors], pager, device, expected
    )


def _carry_out(moves: list[_Move], pager: Pager, device: torch.device | None, expected: int) -> None:
    """Every new home has its bytes before any tensor changes."""
    by_source = {id(move.source): move for move in reversed(moves)}
    extents: list[Extent] = []
    at_home: list[Extent] = []
    for extent in extents_of(move.source for move in moves):
        first = extent.tensors[0]
        stays = (
            isinstance(first, Offloaded)
            and _has_like_store(first.part, pager)
            and device in (None, first.device)
        )
        (at_home if stays else extents).append(extent)
    extents.sort(key=lambda extent: -extent.nbytes)  # the small ones fill what the large ones leave of a slab
    real = [extent for extent in extents if not has_no_data(extent.tensors[0])]
    pager.store.require_room([(device or extent.tensors[0].device, extent.nbytes) for extent in real])
    expected += sum(extent.nbytes for extent in extents)
    made = []
    for extent in extents:
        first = extent.tensors[0]
        with unseen(has_no_data(first)), torch.inference_mode(False):
            home = pager.store.home_for(extent.bytes(), device or first.device, expected)
        made.append(Part(home, device or first.device, pager, by_source[id(first)].weight))
        expected -= extent.nbytes
    for first in (extent.tensors[0] for extent in at_home):
        part_of(first).join(pager, by_source[id(first)].weight)
    with _followed_by_ddp(move.target for move in moves if not isinstance(move.target, Offloaded)):
        for extent, part in zip(extents, made, strict=True):
            for source in extent.tensors:
                layout = Layout.of(source)
                layout = layout._replace(offset=layout.offset - extent.start // layout.dtype.itemsize)
                _rebind(by_source[id(source)].target, part, layout)


@contextmanager
def _followed_by_ddp(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Around a change of these tensors' classes."""
    held = [each for each in tensors if is_held_by_autograd(each) and not has_no_data(each)]
    if any(node_has_hooks(get_gradient_edge(each).node) for each in held):
        raise CkconfError(
            "offload_weights cannot move a trained parameter whose `AccumulateGrad` node has a hook, as "
            "Horovod's have, since the hook would be lost. Apply the policy before those hooks are "
            "registered, or use `offload_optimizer` alone."
        )
    try:
        yield
    finally:
        renew_reducers(held)


def _rebind(tensor: Tensor, part: Part, layout: Layout) -> None:
    if isinstance(tensor, Offloaded):
        set_data(tensor, offloaded_tensor(part, layout))
        return
    cls = class_for(type(tensor))
    if cls is Offloaded and isinstance(tensor, nn.Parameter):
        vars(tensor)[PARAMETER_MARK] = True
    with unseen(part.is_fake):
        become(tensor, offloaded_tensor(part, layout, cls))


def bring_back(tensors: Iterable[Tensor]) -> None:
    """Make offloaded tensors plain ones on their device. Either all of them come back or none does."""
    extents = extents_of(tensors)
    for pager in {part_of(extent.tensors[0]).pager for extent in extents}:
        with unseen(any(part.is_fake for part in pager.parts)):
            pager.release_all()
    arrived = []
    for extent in extents:
        part = part_of(extent.tensors[0])
        with unseen(part.is_fake), torch.inference_mode(False):
            arrived.append(part.home.for_keeps(part.on_host(), part.device))
        part.home.page_out()
    with _followed_by_ddp(tensor for extent in extents for tensor in extent.tensors):
        for extent, data in zip(extents, arrived, strict=True):
            for tensor in extent.tensors:
                with unseen(is_fake(data)), torch.inference_mode(False):
                    shift = int(data.storage_offset())
                    make_plain(tensor, view(Layout.of(tensor), data, data.untyped_storage(), shift))


def _assign(tensor: Offloaded, value: Tensor) -> None:
    """`tensor.data = value`, as in `model.to(...)` or when adapters are merged."""
    old = part_of(tensor)
    pager, weight = old.pager, old.weight
    if not is_movable(value) or is_fake(value) != old.is_fake:
        with unseen(old.is_fake):
            old.release()
        make_plain(tensor, value)
        return
    # When a model is moved or cast, the weights that are like this one follow.
    is_converted = (value.device, value.dtype) != (tensor.device, tensor.dtype)
    expected = sum(part.nbytes for part in pager.parts if part.device != value.device) if is_converted else 0
    scales = [_Move(each, each, weight) for each in scales_of(tensor) if not isinstance(each, Offloaded)]
    _carry_out([_Move(value, tensor, weight), *scales], pager, None, expected)
    old.join(pager, Weight())  # it may live on in a backup, which must not be fetched with the weight


def _has_like_store(part: Part, pager: Pager) -> bool:
    """A trial's policy names no directory, and need not move the weights to another."""
    mine, theirs = part.pager.store, pager.store
    if part.pager.is_host != pager.is_host:
        return False
    return mine.kind == theirs.kind and (mine.kind == "cpu" or theirs.directory in (None, mine.directory))


Offloaded.assign = staticmethod(_assign)  # type: ignore[assignment]
