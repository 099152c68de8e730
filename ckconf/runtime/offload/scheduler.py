"""When offloaded tensors leave the device and when they return.

Every decision follows from the order of `put`, `close` and `get`, and none from how fast the store
is. So a slow store costs time and never memory, and fake tensors give the peak of a real run.
"""

import itertools
import threading
import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ckconf._torch.autograd import next_node_number
from ckconf._torch.tensors import is_fake
from ckconf.errors import CkconfError, CkconfWarning
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload import host
from ckconf.runtime.offload.disk import DiskStore
from ckconf.runtime.offload.extents import is_movable, is_scattered, pack, unpack
from ckconf.runtime.offload.finalizer import raise_interrupt
from ckconf.runtime.offload.ledger import Kind, LedgerEntry, OffloadedBytes
from ckconf.runtime.offload.storage import OffloadedStorage
from ckconf.runtime.offload.stores import Nowhere, Store, fakes_are_cuda
from ckconf.runtime.tensors import ByStorage

# The window of bytes in flight scales with the model, so that it hides the store's latency on a large
# one and still saves memory on a small one: a few tensors, or a share of all that is stored if that is more.
WINDOW_TENSORS = 3
WINDOW_SHARE = 1 / 8
WINDOW_MAX_BYTES = 1 << 30
BURST_SHARE = 0.6  # of all that is stored

_LOOKAHEAD = 96  # how many earlier puts a prefetch considers


class Offloader:
    """Offloads one model's regions to one kind of store. A copy of it starts empty."""

    def __init__(self, kind: Kind, directory: Path | None = None) -> None:
        self._kind = kind
        self._directory = directory
        self._disk: DiskStore | None = None
        self._lock = threading.RLock()  # replicas of a model, and each GPU's backward, have their own threads
        self._account = OffloadedBytes()
        self._stored_bytes = 0  # as of the last put, so that the window does not shrink during backward
        self._shipments = itertools.count()
        self._positions = itertools.count()
        self._op = -1
        # The graph alone keeps anything alive: every reference from here is weak. The dicts are plain
        # ones, as `weakref`'s are slower, and clean up in Python code, which could swallow a Ctrl-C.
        self._parked: dict[int, weakref.ref[_Away]] = {}
        self._by_storage: ByStorage[dict[weakref.ref[OffloadedStorage], None]] = ByStorage()
        self._unsent: list[weakref.ref[OffloadedStorage]] = []
        # What takes device memory, least recently needed first, with the shipment that needed it.
        self._on_device: dict[weakref.ref[OffloadedStorage], int] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"kind": self._kind, "directory": self._directory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Offloader.__init__(self, **state)

    def open(self) -> "Shipment":
        """Begin one call of a region."""
        raise_interrupt()
        return Shipment(self, next(self._shipments))

    def _put(self, tensor: Tensor, shipment: int) -> "Parked":
        store = self._store_for(tensor) if is_movable(tensor) else None
        if store is None:
            return InPlace(tensor)
        with self._lock:
            # Autograd saves an op's inputs before it runs, and the op may yet fill one (RReLU's noise).
            op = next_node_number()
            if op != self._op:
                self._op = op
                self._send()
                self._release_all_but(self._window(self._recent()))
            layout = Layout.of(tensor)
            storage = self._storage_holding(tensor, layout)
            scattered = None
            if storage is None and is_scattered(layout):
                scattered, tensor = layout, pack(layout, tensor)
                layout = Layout.of(tensor)
            if storage is None:
                storage = OffloadedStorage(tensor, layout, store, LedgerEntry(self._kind, self._account))
                if (storages := self._by_storage.find(tensor)) is None:
                    storages = self._by_storage.add(tensor, {})
                storages[weakref.ref(storage, storages.pop)] = None
                self._queue(storage, shipment)
            elif storage.join(tensor, layout):
                self._queue(storage, shipment)
            parked = _Away(self, storage, layout, scattered, shipment, next(self._positions))
            self._parked[parked.position] = weakref.ref(parked, partial(self._parked.pop, parked.position))
            return parked

    def _close(self, shipment: int) -> None:
        """The region's last tensors stay until the next region ends. The last region's never leave."""
        with self._lock:
            recent = self._recent(shipment)
            staying = self._window(recent)
            # A selective region puts all its tensors as it ends, so their copies have had no kernel to hide
            # behind. They stay too, unless the region is most of the model.
            queued = {reference() for reference in self._unsent}
            unsent = [storage for storage in recent if storage in queued]
            if sum(storage.nbytes for storage in unsent) <= BURST_SHARE * self._stored_bytes:
                staying = list(dict.fromkeys([*staying, *unsent]))
            # Those go last, and in backward's order: it may come next, and frees each once that has gone.
            places: dict[object, int] = {storage: place for place, storage in enumerate(staying, 1)}
            self._unsent.sort(key=lambda reference: places.get(reference(), 0))
            self._send()
            self._release_all_but(staying)

    def _get(self, parked: "_Away") -> Tensor:
        raise_interrupt()
        with self._lock:
            self._send()
            upcoming = self._upcoming(parked)
            upcoming.pop(parked.storage, None)
            # One that overfills the window would wait through a whole backward, at the longest sequences.
            ahead = self._window(
                storage
                for storage, shipment in upcoming.items()
                if shipment == parked.shipment or storage.nbytes <= WINDOW_MAX_BYTES
            )
            wanted = [parked.storage, *ahead]
            # A region's tensors are not always read in reverse, nor only once.
            behind = self._window(
                [storage for storage in self._recent(parked.shipment) if storage not in wanted]
            )
            # So the window may draw back for a moment. What is here for later stays, or it would come twice.
            here = [storage for storage in upcoming if storage.is_on_device]
            self._release_all_but([*wanted, *behind, *here])
            for storage in wanted:
                storage.fetch()
            for storage in reversed(ahead):
                self._note_needed(storage, upcoming[storage])
            self._note_needed(parked.storage, parked.shipment)
            return parked.storage.tensor(parked.layout)

    def _store_for(self, tensor: Tensor) -> Store | None:
        device = tensor.device
        link = host.link_for(device)
        if is_fake(tensor):
            moves = self._kind == "disk" or link is not None or fakes_are_cuda.get()
            return Nowhere(self._kind) if moves else None
        if link is None and device.type != "cpu":
            if device.type != "meta":
                message = f"offload: {self._kind} moves CUDA and CPU tensors only; those on {device} stay."
                warnings.warn(message, CkconfWarning, stacklevel=1)
            return None
        if self._kind == "cpu":
            return None if link is None else host.HostStore(link)
        with self._lock:
            if self._disk is None or not self._disk.is_usable:
                self._disk = DiskStore(self._directory)
            return self._disk

    def _storage_holding(self, tensor: Tensor, layout: Layout) -> OffloadedStorage | None:
        storages = [reference() for reference in list(self._by_storage.find(tensor) or ())]
        fitting = [storage for storage in storages if storage and storage.contains(tensor, layout)]
        return min(fitting, key=lambda storage: (storage.nbytes, storage.extent.start), default=None)

    def _queue(self, storage: OffloadedStorage, shipment: int) -> None:
        self._stored_bytes = self._account.held[self._kind]
        self._unsent.append(weakref.ref(storage))
        self._note_needed(storage, shipment)

    def _send(self) -> None:
        unsent, self._unsent = self._unsent, []
        for reference in unsent:
            if storage := reference():
                storage.send()

    def _note_needed(self, storage: OffloadedStorage, shipment: int) -> None:
        reference = weakref.ref(storage)
        self._on_device.pop(reference, None)
        self._on_device[reference] = shipment

    def _recent(self, shipment: int | None = None) -> list[OffloadedStorage]:
        """What is on the device, for one shipment or for all, most recently needed first."""
        return [
            storage
            for reference, needer in reversed(self._on_device.items())
            if (shipment is None or needer == shipment) and (storage := reference()) is not None
        ]

    def _upcoming(self, parked: "_Away") -> dict[OffloadedStorage, int]:
        """What backward will want next: the earlier puts of this region, then of the region before."""
        upcoming: dict[OffloadedStorage, int] = {}
        own = before = parked.shipment
        positions = range(parked.position - 1, parked.position - 1 - _LOOKAHEAD, -1)
        for reference in filter(None, map(self._parked.get, positions)):
            if (earlier := reference()) is not None:
                shipment = earlier.shipment
                if shipment != own and shipment != before:
                    if before != own:
                        break
                    before = shipment
                upcoming[earlier.storage] = shipment
        return upcoming

    def _window(self, storages: Iterable[OffloadedStorage]) -> list[OffloadedStorage]:
        """The first of these, up to and including the one that fills the window."""
        taken: list[OffloadedStorage] = []
        nbytes = largest = 0
        share = WINDOW_SHARE * self._stored_bytes
        for storage in storages:
            taken.append(storage)
            nbytes += storage.nbytes
            if storage.nbytes > largest:
                largest = storage.nbytes
            if (nbytes >= share and nbytes >= WINDOW_TENSORS * largest) or nbytes >= WINDOW_MAX_BYTES:
                break
        return taken

    def _release_all_but(self, kept: list[OffloadedStorage]) -> None:
        staying = set(map(weakref.ref, kept))
        try:
            for reference in [each for each in self._on_device if each not in staying]:
                if (storage := reference()) is not None:
                    storage.release()
                del self._on_device[reference]
        except CkconfError:
            # The writes behind a failed one fail too. Those tensors stay, and trouble no later step.
            self._on_device.clear()
            raise


class Shipment:
    """What one call of a region offloads."""

    def __init__(self, offloader: Offloader, number: int) -> None:
        self._offloader = offloader
        self._number = number

    def put(self, tensor: Tensor) -> "Parked":
        """Offload a detached tensor, which must share its version counter with the one that the model has.

        The caller sees to it that the tensor is not changed in place before `get`. If it is, `get` gives
        the values from before the change or from after it, and never a mixture.
        """
        return self._offloader._put(tensor, self._number)

    def close(self) -> None:
        """End the call. Like `put` and `get`, this raises `CkconfError` if an earlier write has failed."""
        self._offloader._close(self._number)


class Parked(Protocol):
    """A tensor that waits for backward. Its room in the store is freed with the last one that shares it."""

    def get(self) -> Tensor:
        """The tensor, with its values, dtype, device, shape and strides. Do not change it in place."""


class InPlace:
    """A tensor that the store does not take, as the host does not take a CPU's."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get(self) -> Tensor:
        return self._tensor


class _Away:
    def __init__(
        self,
        offloader: Offloader,
        storage: OffloadedStorage,
        layout: Layout,
        scattered: Layout | None,
        shipment: int,
        position: int,
    ) -> None:
        self.storage = storage
        self.layout = layout
        self.shipment = shipment
        self.position = position
        self._scattered = scattered  # the tensor's own layout, if the storage is a packed copy of it
        self._offloader = offloader

    def get(self) -> Tensor:
        tensor = self._offloader._get(self)
        return tensor if self._scattered is None else unpack(self._scattered, tensor)
