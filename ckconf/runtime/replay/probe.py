"""Ways to tell whether something writes to a tensor, and to have its earlier values if so.

None takes more than a few kilobytes of the tensor's device before a write happens.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.compiler import compiler_is_tracing, never_traced
from ckconf._torch.ops import LeanDispatchMode
from ckconf._torch.releases import LAZY_COPIES_CAN_BE_RESIZED
from ckconf._torch.tensors import (
    copy_on_write,
    end_copy_on_write,
    is_fake,
    share_memory_still,
    storage_address_of,
)
from ckconf.graph.ops import OpFacts, facts_of, written_tensors
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.finalizer import finalizer
from ckconf.runtime.offload.ledger import booked_copy
from ckconf.runtime.offload.stores import fakes_are_cuda
from ckconf.runtime.ranks import note_collective
from ckconf.runtime.replay.fingerprint import Fingerprint, differing, fingerprint
from ckconf.runtime.replay.settings import suspended_autocast, with_autocast
from ckconf.runtime.tensors import (
    ByStorage,
    alias,
    bookkeeping,
    duplicate,
    is_offloaded,
    is_parameter,
    is_strided,
    memory_of,
)

# Up to this size, a tensor costs less to copy than to watch.
SMALL_BYTES = 4096
_CHEAP_COPY_BYTES = 1 << 18
# Pinned memory needs no wait for the device, but torch never gives it back.
_MOST_PINNED_BYTES = 1 << 22


class Probe:
    """Notices a write by the tensor's fingerprint. Subclasses can also undo it."""

    has_copy = False

    def __init__(self, before: Fingerprint | None) -> None:
        self._before = before
        self.verdict: bool | None = None  # whether the tensor has changed, while that is known

    def is_free(self, tensor: Tensor) -> bool:
        """Whether keeping the probe beside the tensor takes no more of the device's memory."""
        return True

    def differs_from(self, tensor: Tensor) -> bool:
        if self.verdict is not None:
            return self.verdict
        return bool(differing([(self._before, fingerprint(tensor))]))

    def contents(self) -> Tensor | None:
        """The values that the tensor had, if they are still to be had."""
        return None


def compare_at_once(probed: Iterable[tuple[Probe, Tensor]]) -> None:
    """Set the `verdict` of each probe on an accelerator, with one wait in all."""
    waiting = [
        (probe, tensor)
        for probe, tensor in probed
        if not (tensor.is_cpu or is_offloaded(tensor)) and probe.verdict is None
    ]
    if waiting:
        changed = set(differing([(probe._before, fingerprint(tensor)) for probe, tensor in waiting]))
        for place, (probe, _) in enumerate(waiting):
            probe.verdict = place in changed


class HostCopy(Probe):
    has_copy = True

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(fingerprint(tensor))
        self._device = tensor.device
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        is_large = tensor.nbytes > _MOST_PINNED_BYTES
        shared = self._earlier_copy(tensor) if is_large else None
        self._copy: Tensor = (
            shared._copy if shared else duplicate(tensor, torch.device("cpu"), non_blocking=not is_large)
        )
        self._booked: object = shared._booked if shared else tensor.is_cpu or booked_copy(tensor.nbytes)

    def _earlier_copy(self, tensor: Tensor) -> "HostCopy | None":
        """Every block may be given the same attention mask, and one copy serves them all."""
        known = _host_copies.find(tensor)
        earlier = None if known is None else known()
        if earlier is None or earlier._view != self._view or differing([(earlier._before, self._before)]):
            _host_copies.add(tensor, weakref.ref(self))
            return None
        return earlier

    def is_free(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu

    def contents(self) -> Tensor:
        return self._copy if self._device == self._copy.device else duplicate(self._copy, self._device)


_host_copies: ByStorage[weakref.ref[HostCopy]] = ByStorage()


class ForeseenCopy:
    """For an estimate, which has no warm-up: counts the `HostCopy` that a real one would take of a tensor.

    The count ends with this object, or with the tensor's memory.
    """

    _booked: list[object]

    def __init__(self, tensor: Tensor) -> None:
        is_on_accelerator = fakes_are_cuda.get() or tensor.device.type not in ("cpu", "meta")
        if not (is_on_accelerator and is_strided(tensor)):
            return
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        by_view = _foreseen.find(tensor)
        if by_view is None:
            by_view = _foreseen.add(tensor, weakref.WeakValueDictionary())
        shared = by_view.get(view) if tensor.nbytes > _MOST_PINNED_BYTES else None
        self._booked = booked = shared._booked if shared else [booked_copy(tensor.nbytes)]
        self._storage = weakref.ref(tensor.untyped_storage(), lambda _: booked.clear())
        by_view.setdefault(view, self)


_foreseen: ByStorage[weakref.WeakValueDictionary[Any, ForeseenCopy]] = ByStorage()


class LazyCopy(Probe):
    """Shares a CPU tensor's memory until either side is written to."""

    has_copy = True

    def __init__(self, tensor: Tensor, copy: Tensor) -> None:
        super().__init__(None)
        # A tuple frees its last item first. Ending the lease while the copy lives would copy the storage.
        self._held = None if LAZY_COPIES_CAN_BE_RESIZED else _lease_on(tensor), copy

    @staticmethod
    def of(tensor: Tensor) -> "LazyCopy | None":
        if not _can_share(tensor):
            return None
        if torch.distributed.is_available() and torch.distributed.is_initialized() and is_parameter(tensor):
            return None  # FSDP resizes a weight's storage, which torch cannot do to a shared one
        try:
            with bookkeeping(tensor):
                return LazyCopy(tensor, copy_on_write(tensor.detach()))
        except RuntimeError:  # mapped and shared memory cannot do it
            return None

    def is_free(self, tensor: Tensor) -> bool:
        return share_memory_still(tensor, self._held[1])

    def differs_from(self, tensor: Tensor) -> bool:
        if share_memory_still(tensor, self._held[1]):
            return False
        return bool(differing([(fingerprint(self._held[1]), fingerprint(tensor))]))

    def contents(self) -> Tensor:
        return self._held[1]


class SharedCopy(LazyCopy):
    """One lazy copy for all who find the same values. A compiled kernel would turn each into a real one."""

    def __init__(self, probe: LazyCopy) -> None:
        Probe.__init__(self, None)
        self._held = probe._held

    @staticmethod
    def in_place_of(probe: LazyCopy, tensor: Tensor) -> "SharedCopy":
        known = _shared_copies.find(tensor)
        shared = None if known is None else known()
        if shared is None or Layout.of(shared.contents()) != Layout.of(tensor) or shared.differs_from(tensor):
            _shared_copies.add(tensor, weakref.ref(shared := SharedCopy(probe)))
        return shared

    def is_free(self, tensor: Tensor) -> bool:
        return True


_shared_copies: ByStorage[weakref.ref[SharedCopy]] = ByStorage()


class CopyBeforeWrite(Probe):
    """For a tensor too large to copy on suspicion. A `WriteWatcher` must be active while it may change."""

    def __init__(self, tensor: Tensor, before: Fingerprint | None) -> None:
        super().__init__(before)
        self.original = alias(tensor)  # which stays as it is if the tensor is given other `data`
        self._copy: Tensor | None = None

    def take_copy(self) -> None:
        if self._copy is None:
            self._copy = duplicate(self.original)

    def differs_from(self, tensor: Tensor) -> bool:
        if self._copy is not None:
            return True
        is_rebound = tensor.untyped_storage() is not self.original.untyped_storage()
        has_changed = is_rebound if self._before is None else super().differs_from(tensor)
        if has_changed and is_rebound:
            self._copy = self.original
        return has_changed

    def contents(self) -> Tensor | None:
        return self._copy


class OffloadedCopy(Probe):
    """For an offloaded weight, which sees every write to itself. It takes none of the device's memory."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(None)
        self._earlier: Tensor = tensor.snapshot()

    def differs_from(self, tensor: Tensor) -> bool:
        earlier = self._earlier
        return memory_of(tensor) is not memory_of(earlier) or Layout.of(tensor) != Layout.of(earlier)

    def contents(self) -> Tensor:
        return self._earlier


class WriteWatcher(LeanDispatchMode):
    """Has each probe take its copy just before an op writes to its tensor's storage."""

    supports_higher_order_operators = True

    def __init__(self, probes: Iterable[CopyBeforeWrite] = ()) -> None:
        super().__init__()
        self._probes: defaultdict[Any, list[CopyBeforeWrite]] = defaultdict(list)
        for probe in probes:
            self._probes[probe.original.untyped_storage()].append(probe)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @never_traced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(func), kwargs or {}
        if facts.autocast_name and (devices := suspended_autocast(facts.autocast_name)):
            return with_autocast(devices, self.__torch_dispatch__, func, types, args, kwargs)
        if facts.writes and not facts.ignorable and not compiler_is_tracing():
            if not all(kind is Tensor or is_fake(kind) for kind in types):
                return NotImplemented  # the subclass goes first, and its plain ops come back here
            for tensor in written_tensors(facts, args, kwargs):
                for probe in self._probes.pop(tensor.untyped_storage(), ()):
                    probe.take_copy()
        if facts.family == "collective":
            note_collective()
        self.before(facts, args, kwargs)
        return facts.run(*args, **kwargs)

    def before(self, facts: OpFacts, args: Any, kwargs: Any) -> None:
        """For a subclass to look at each op."""


def is_cheap_to_probe(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.nbytes <= _CHEAP_COPY_BYTES or _can_share(tensor))


def _can_share(tensor: Tensor) -> bool:
    # A write moves the tensor to new memory, which would cut it off from whoever shares the old.
    if not (tensor.is_cpu and (storage := tensor.untyped_storage()).resizable()):
        return False
    storage_address_of(tensor)  # raises for a storage that forbids reading, on which `is_shared` would abort
    return not storage.is_shared()


_leases: ByStorage[weakref.ref[Any]] = ByStorage()


def _lease_on(tensor: Tensor) -> object:
    """An object that lives as long as any probe shares the storage's memory, and then unmarks it."""
    known = _leases.find(tensor)
    lease = None if known is None else known()
    if lease is None:
        lease = finalizer(partial(_end_lease, weakref.ref(tensor.untyped_storage())))
        _leases.add(tensor, weakref.ref(lease))
    return lease


def _end_lease(reference: weakref.ref[torch.UntypedStorage]) -> None:
    if (storage := reference()) is not None:
        end_copy_on_write(storage)
