"""Turns tensors into offloaded ones and back. Each stays the object that it was, and its aliases follow."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ckconf._torch.autograd import hooks_of_node
from ckconf._torch.optimizers import is_held_by_autograd, owners_of_gradients, renew_reducers, thawed
from ckconf._torch.swapping import PARAMETER_MARK, become
from ckconf._torch.tensors import is_fake
from ckconf.errors import CkconfError
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import view
from ckconf.runtime.residency.offloaded.pager import Pager, Part, Weight
from ckconf.runtime.residency.offloaded.sharing import Extent, add_followers, extents_of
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
    move_out([(Weight(), tensors) for tensors in weights], pager, device, expected)


def move_out(
    groups: Sequence[tuple[Weight, Sequence[Tensor]]],
    pager: Pager,
    device: torch.device | None,
    expected: int,
) -> None:
    """Every new home has its bytes before any tensor changes."""
    weight_of = {id(each): weight for weight, tensors in reversed(groups) for each in tensors}
    extents: list[Extent] = []
    at_home: list[Extent] = []
    for extent in extents_of(each for _, tensors in groups for each in tensors):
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
    add_followers(real)
    if real:
        Offloaded.follow_assignments()
    expected += sum(extent.nbytes for extent in extents)
    made = []
    for extent in extents:
        first = extent.tensors[0]
        with unseen(has_no_data(first)), torch.inference_mode(False):
            home = pager.store.home_for(extent.bytes(), device or first.device, expected)
        made.append(Part(home, device or first.device, pager, weight_of[id(first)]))
        expected -= extent.nbytes
    for first in (extent.tensors[0] for extent in at_home):
        part_of(first).join(pager, weight_of[id(first)])
    with followed_by_autograd(
        t for extent in extents for t in extent.tensors if not isinstance(t, Offloaded)
    ):
        for extent, part in zip(extents, made, strict=True):
            for source in extent.tensors:
                layout = Layout.of(source)
                layout = layout._replace(offset=layout.offset - extent.start // layout.dtype.itemsize)
                rebind(source, part, layout)


@contextmanager
def followed_by_autograd(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Around a change of these tensors' classes, which neither DDP nor a `grad` attribute would see."""
    tensors = list(tensors)
    gradients = owners_of_gradients([each for each in tensors if not has_no_data(each)])
    held = [each for each in tensors if is_held_by_autograd(each) and not has_no_data(each)]
    with thawed(held):
        has_hooks = any(hooks_of_node(get_gradient_edge(each).node) for each in held)
    if has_hooks:
        raise CkconfError(
            "offload_weights cannot move a trained parameter whose `AccumulateGrad` node has a hook, as "
            "Horovod's have, since the hook would be lost. Apply the policy before those hooks are "
            "registered, or use `offload_optimizer` alone."
        )
    try:
        yield
    finally:
        for owner, gradient in gradients:
            owner.grad = gradient
        renew_reducers(held)


def rebind(tensor: Tensor, part: Part, layout: Layout) -> None:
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
    add_followers(extents := extents_of(tensors))
    for pager in {part_of(extent.tensors[0]).pager for extent in extents}:
        with unseen(any(part.is_fake for part in pager.parts)):
            pager.release_all()
    arrived = []
    for extent in extents:
        part = part_of(extent.tensors[0])
        with unseen(part.is_fake), torch.inference_mode(False):
            arrived.append(part.home.for_keeps(part.on_host(), part.device))
        part.home.page_out()
    with followed_by_autograd(tensor for extent in extents for tensor in extent.tensors):
        for extent, data in zip(extents, arrived, strict=True):
            for tensor in extent.tensors:
                with unseen(is_fake(data)), torch.inference_mode(False):
                    shift = int(data.storage_offset())
                    make_plain(tensor, view(Layout.of(tensor), data, data.untyped_storage(), shift))


def _has_like_store(part: Part, pager: Pager) -> bool:
    """A trial's policy names no directory, and need not move the weights to another."""
    mine, theirs = part.pager.store, pager.store
    if part.pager.is_host != pager.is_host:
        return False
    return mine.kind == theirs.kind and (mine.kind == "cpu" or theirs.directory in (None, mine.directory))
