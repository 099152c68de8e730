"""Sends each gradient to the host as soon as autograd has it."""

import warnings
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ckconf._torch.optimizers import (
    has_hooks_before_accumulation,
    has_other_holders,
    hooks_after_accumulation,
)
from ckconf._torch.swapping import become
from ckconf._torch.tensors import base_of, is_fake, version_of
from ckconf.errors import CkconfWarning
from ckconf.runtime.layout import Layout
from ckconf.runtime.residency.offloaded.finding import is_hostable, is_movable
from ckconf.runtime.residency.offloaded.homes import Home, Unreal
from ckconf.runtime.residency.offloaded.host import Host, is_off_host
from ckconf.runtime.residency.offloaded.moving import bring_back
from ckconf.runtime.residency.offloaded.owners import refuse_deepspeed
from ckconf.runtime.residency.offloaded.pager import Part, Weight
from ckconf.runtime.residency.offloaded.placing import Placement
from ckconf.runtime.residency.offloaded.room import OPTIMIZER, require_host_memory
from ckconf.runtime.residency.offloaded.sharing import Extent
from ckconf.runtime.residency.offloaded.tensor import Offloaded, has_no_data, offloaded_tensor
from ckconf.runtime.tensors import is_gapless, unseen

_SHARED = (
    "`offload_optimizer` leaves a gradient on the device, since another tensor shares its memory. An "
    "estimate does not count it. Take views of `weight.grad` after backward, or clone them."
)


class Slot:
    """A parameter's hook, and the pinned memory that its gradient has in every step.

    It runs ahead of the user's hooks, so whatever they take of the gradient is of the offloaded one.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.nbytes = 0  # as the host has counted it
        self._home: Home | None = None
        self._kind: tuple[int, torch.device] | None = None  # of that home
        self._part: weakref.ref[Part] | None = None
        self._next: weakref.ref[Slot] | None = None  # whose gradient came after this one's

    def __call__(self, parameter: Tensor) -> None:
        refuse_deepspeed(parameter)
        if (gradient := parameter.grad) is None or not is_off_host(parameter):
            return
        with self.host.lock:
            if _may_leave(gradient) and not _is_shared(parameter, gradient):
                self._send(parameter, gradient)
            self._fetch_following()

    def _send(self, parameter: Tensor, gradient: Tensor) -> None:
        layout = Layout.of(gradient)
        if not is_fake(gradient):
            Offloaded.follow_assignments()
        with unseen(is_fake(gradient)), torch.inference_mode(False):
            data = Extent(layout.start, layout.stop, [gradient]).bytes()
            part = Part(self._vacant_home(data), gradient.device, self.host, Weight())
            part.data, self._part = data, weakref.ref(part)
            part.note_write()
            self.host.after_op([part])
            # Whoever has the gradient's object goes on seeing what is added to it.
            become(gradient, offloaded_tensor(part, layout._replace(offset=0)))
        parameter.grad = gradient

    def _vacant_home(self, data: Tensor) -> Home:
        """Its last tenant's copies are all ahead of the compute stream, and so of the next one's."""
        host, kind = self.host, (data.numel(), data.device)
        if self._home is None or self._kind != kind or self._tenant() is not None:
            if is_fake(data):
                home: Home = Unreal(data)
            else:
                home = host.store.pinned_home(data.numel(), data.device, max(host.unpinned_bytes, kind[0]))
            host.unpinned_bytes -= self.nbytes * (self._home is None)
            self._home, self._kind = host.store.counted(home), kind
        return self._home

    def _tenant(self) -> Part | None:
        return None if self._part is None else self._part()

    def _fetch_following(self) -> None:
        """When gradients accumulate, those that the device will add to next come back ahead of that."""
        host, slot = self.host, self
        if host.latest_slot and (latest := host.latest_slot()) is not None and latest is not self:
            latest._next = weakref.ref(self)
        host.latest_slot = weakref.ref(self)
        room = host.window // 2
        while room > 0 and slot._next and (following := slot._next()) and following is not self:
            if (part := (slot := following)._tenant()) is None:
                break
            room -= part.nbytes
            with unseen(part.is_fake), torch.inference_mode(False):
                host.fetch_early(part)

    def count(self, nbytes: int) -> None:
        """Tell the host how large the gradient will be."""
        self.host.gradient_bytes += nbytes - self.nbytes
        self.host.unpinned_bytes += (nbytes - self.nbytes) * (self._home is None)
        self.nbytes = nbytes


def _may_leave(gradient: Tensor) -> bool:
    """Not if it is sparse or has a graph, or lies in a buffer through which someone else may read it."""
    if isinstance(gradient, Offloaded) or gradient.requires_grad or not is_movable(gradient):
        return False
    is_slice = gradient.untyped_storage().nbytes() > gradient.nbytes
    is_in_buffer = base_of(gradient) is not gradient or (is_slice and version_of(gradient) > 0)
    return is_gapless(gradient) and not is_in_buffer


def _is_shared(parameter: Tensor, gradient: Tensor) -> bool:
    """Warns if so. Only autograd, which will not write to it, has had a new gradient that no hook saw."""
    was_seen = version_of(gradient) > 0 or has_hooks_before_accumulation(parameter)
    if is_shared := was_seen and not is_fake(gradient) and has_other_holders(gradient):
        warnings.warn(_SHARED, CkconfWarning, stacklevel=1)
    return is_shared


def slot_of(parameter: Tensor) -> Slot | None:
    return next((each for each in hooks_after_accumulation(parameter).values() if type(each) is Slot), None)


def hostable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if is_hostable(parameter)]


def require_room_to_train(parameters: Iterable[Tensor], placement: Placement) -> None:
    """For the gradients that have no memory on the host yet, and the weights that are about to go there."""

    def size_of(tensors: Iterable[Tensor]) -> int:
        return sum(each.nbytes for each in set(tensors) if is_off_host(each) and not has_no_data(each))

    if nbytes := size_of(each for each in parameters if each.requires_grad and not _is_pinned(each)):
        weights = (w for pager, some in placement.items() if pager.store.kind == "cpu" for w in some)
        moving = size_of(each for tensors in weights for each in tensors if not isinstance(each, Offloaded))
        purpose = " for the weights and gradients" if moving else " for the gradients"
        require_host_memory(nbytes + moving, OPTIMIZER._replace(purpose=purpose))


def require_room_for_backward(module: nn.Module, host: Host) -> None:
    """For all of the model's gradients, since it may have come to the device after `apply`."""
    if host.unpinned_bytes and any(is_off_host(each) and not has_no_data(each) for each in hostable(module)):
        require_host_memory(host.unpinned_bytes, OPTIMIZER._replace(purpose=" for the gradients"))


def _is_pinned(parameter: Tensor) -> bool:
    return (slot := slot_of(parameter)) is not None and slot._home is not None


def watch(parameters: Iterable[Tensor], host: Host) -> None:
    """Give a module's parameters slots. Frozen ones get them too, since they may be thawed."""
    sizes = []
    for parameter in filter(is_hostable, parameters):
        if (slot := slot_of(parameter)) is None or slot.host is not host:
            unwatch([parameter])
            slot, is_trained = Slot(host), parameter.requires_grad
            try:
                parameter.requires_grad_(True).register_post_accumulate_grad_hook(slot)
            finally:
                parameter.requires_grad_(is_trained)
            hooks = hooks_after_accumulation(parameter)
            for key in list(hooks)[:-1]:  # torch does not heed `move_to_end`
                hooks[key] = hooks.pop(key)
        slot.count(parameter.nbytes * parameter.requires_grad)
        sizes += [slot.nbytes] * (slot.nbytes > 0)
    host.note_gradients(sizes)


def bring_back_gradients(parameters: Iterable[Tensor]) -> None:
    """Either all of them come back or none does."""
    away = [(each, each.grad) for each in parameters if each.is_leaf and isinstance(each.grad, Offloaded)]
    bring_back(gradient for _, gradient in away)
    for parameter, gradient in away:
        parameter.grad = gradient


def unwatch(parameters: Iterable[Tensor]) -> None:
    for hooks in map(hooks_after_accumulation, parameters):
        for key in [key for key, each in hooks.items() if type(each) is Slot]:
            hooks.pop(key).count(0)
