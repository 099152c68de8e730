"""Where a tensor waits for backward: in memory, offloaded, with an outer region, or nowhere."""

import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.autograd import after_backward, hand_back_originals, in_backward, saved_tensor_hooks
from ckconf._torch.compiler import never_traced
from ckconf._torch.settings import function_mode_of
from ckconf._torch.tensors import version_of
from ckconf.runtime.offload.scheduler import InPlace
from ckconf.runtime.region import Region
from ckconf.runtime.saved.dropping import find_dropped, offers
from ckconf.runtime.saved.pinning import DataWatcher
from ckconf.runtime.saved.values import Held
from ckconf.runtime.tensors import alias, is_parameter, is_strided, version_witness


class Overwritten(RuntimeError):
    """What autograd raises by itself when no saved-tensor hook stands in its way."""

    def __init__(self) -> None:
        super().__init__(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )


class Resident:
    """A tensor that stays where it is. What may be the saving op's output is detached, or it would leak."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor, is_input: bool = False) -> None:
        self.tensor = tensor if is_input or tensor.is_leaf else alias(tensor)
        self.version = version_of(tensor)

    def get(self) -> Tensor:
        if version_of(self.tensor) != self.version:
            raise Overwritten
        return self.tensor


class Watched:
    """A tensor held elsewhere, which still notices a write to the original."""

    __slots__ = ("__weakref__", "_held", "_version", "_witness")

    def __init__(self, tensor: Tensor, held: Held) -> None:
        self._held = held
        self._witness = version_witness(tensor)
        self._version = version_of(tensor)

    def get(self) -> Tensor:
        if self._witness is not None and version_of(self._witness) != self._version:
            raise Overwritten
        return self._held.get()


class _Foreign:
    """A tensor packed by hooks that are not ckconf's."""

    __slots__ = ("__weakref__", "_packed", "_unpack", "tensor")

    def __init__(self, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
        self._packed = packed
        self._unpack = unpack
        self.tensor: Tensor | None = None  # torch's checkpoint unpacks each tensor only once in a backward

    def get(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        tensor = self._unpack(self._packed)
        if in_backward():
            self.tensor = tensor
            after_backward(partial(_forget, weakref.ref(self)))
        return tensor


def _forget(reference: weakref.ref[_Foreign]) -> None:
    if (foreign := reference()) is not None:
        foreign.tensor = None


@never_traced
def _unpack(held: Held) -> Tensor:
    return held.get()


def _weight_in(packed: Any) -> Tensor | None:
    """A custom backward may add to a weight's `grad` or `main_grad` itself, or look the weight up."""
    return packed.tensor if type(packed) is Resident and isinstance(packed.tensor, nn.Parameter) else None


class Packer:
    """Receives what autograd saves, and what the regions inside this one hold."""

    # Tensors are known by their order, so every run must present the same ones.
    counts = False
    # This run only serves an outer region's replay, and its graph will be thrown away.
    in_replay = False
    # A tape is following every op.
    records = False

    def __init_subclass__(cls) -> None:
        never_traced(cls.pack)

    def pack(self, tensor: Tensor) -> Held:
        raise NotImplementedError

    def skip(self, tensor: Tensor) -> None:
        """Take note of a tensor that another run might have packed here."""

    def hooks(self) -> AbstractContextManager[Any]:
        hand_back_originals(_weight_in)
        pack: Any = self.pack
        if (watcher := function_mode_of(DataWatcher)) is not None and watcher.is_on:
            pack = partial(watcher.pack, pack)
            pack.__self__ = self
        return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)


class _ForeignHooks(Packer):
    counts = True  # they may be torch.utils.checkpoint's

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._pack = pack
        self._unpack = unpack

    def pack(self, tensor: Tensor) -> Held:
        return Watched(tensor, _Foreign(self._pack(tensor), self._unpack))

    def skip(self, tensor: Tensor) -> None:
        self._pack(tensor)


def ambient_packer() -> Packer | None:
    hooks = saved_tensor_hooks()
    if hooks is None:
        return None
    pack, unpack = hooks
    return pack.__self__ if unpack is _unpack else _ForeignHooks(pack, unpack)  # type: ignore[attr-defined]


def needs_drop_hooks() -> bool:
    """Whether a dropped output that is saved now would go unseen."""
    return isinstance(ambient_packer(), _ForeignHooks | None)


class Keeper(Packer):
    """Decides where the tensors that one region call holds will wait. Close it as the call ends."""

    def __init__(self, region: Region | None = None) -> None:
        self._group = region.spec.group if region else None
        self._outer = ambient_packer()
        self._shipment = None
        self.in_replay = self._outer is not None and self._outer.in_replay
        self.records = self._outer is not None and self._outer.records
        self.stay: Collection[torch.UntypedStorage] = ()  # the model's own storages, never offloaded
        self.dropped_any = False
        self.shipped: list[tuple[Tensor, Watched]] | None = None  # if a list, it takes what is offloaded
        if region is not None and region.offloader is not None:
            self._outer = None
            if not self.in_replay:
                self._shipment = region.offloader.open()
        self.counts = self._outer is not None and self._outer.counts

    @property
    def is_idle(self) -> bool:
        """Whether `pack` would leave any tensor where it is."""
        return self._outer is None and self._shipment is None and not offers

    def pack(self, tensor: Tensor) -> Held:
        dropped = None if self.in_replay else find_dropped(tensor, self._group)
        if dropped is not None:
            self.dropped_any = True
            self.skip(tensor)
            return dropped
        if self._outer is not None:
            return self._outer.pack(tensor)
        if self._shipment is None or not self._is_activation(tensor):
            return Resident(tensor)
        parked = self._shipment.put(alias(tensor))
        if isinstance(parked, InPlace):
            return Resident(tensor)
        held = Watched(tensor, parked)
        if self.shipped is not None:
            self.shipped.append((tensor, held))
        return held

    def skip(self, tensor: Tensor) -> None:
        if self._outer is not None:
            self._outer.skip(tensor)

    def leave_state_of(self, module: nn.Module) -> None:
        if self._shipment is not None:
            self.stay = {
                t.untyped_storage() for t in (*module.parameters(), *module.buffers()) if is_strided(t)
            }

    def close(self) -> None:
        if self._shipment is not None:
            self._shipment.close()

    def _is_activation(self, tensor: Tensor) -> bool:
        return is_strided(tensor) and not is_parameter(tensor) and tensor.untyped_storage() not in self.stay
