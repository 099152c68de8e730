"""The unit that moves: a run of bytes in one storage, shared by every tensor that lies within it."""

import weakref
from functools import partial

import torch
from torch import Tensor

from ckconf._torch.tensors import address_of, is_fake, version_of
from ckconf.errors import CkconfError
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload.extents import covers, extent, view
from ckconf.runtime.offload.finalizer import finalizer
from ckconf.runtime.offload.host import current_stream
from ckconf.runtime.offload.ledger import LedgerEntry
from ckconf.runtime.offload.stores import Replica, Store
from ckconf.runtime.tensors import bookkeeping, version_witness


class OffloadedStorage:
    """Goes through `send`, then `release` and `fetch` in turn. Its replica goes when it does."""

    def __init__(self, tensor: Tensor, layout: Layout, store: Store, entry: LedgerEntry) -> None:
        self._replica: Replica | None = None
        self._replicas: list[Replica] = []  # for the finalizer, which must not refer to the storage
        self._finalizer = finalizer(partial(_clean_up, self._replicas, entry))
        storage = tensor.untyped_storage()
        self.extent = extent(layout, storage.nbytes())
        self.nbytes = len(self.extent)
        self._store = store
        self._version = version_of(tensor)
        witness = None if is_fake(tensor) else version_witness(tensor)
        self._witness = tensor.new_empty(0) if witness is None else witness
        self._witnessed = version_of(self._witness)
        self._origin = weakref.ref(storage)
        self._members = [layout]
        self._data: Tensor | None = self._bytes_in(storage)
        self._stream = current_stream(tensor)  # the copy begins later, when another may be current
        self._fetched = False  # `_data` is a copy, and not the original storage
        self._stays = False
        self._sent_from = 0
        entry.open(self.nbytes)

    @property
    def is_on_device(self) -> bool:
        """Whether the bytes are there, or on their way."""
        return self._data is not None

    def contains(self, tensor: Tensor, layout: Layout) -> bool:
        """Whether another tensor in the same storage lies within these bytes, unchanged since."""
        return (
            self.extent.start <= layout.start
            and layout.stop <= self.extent.stop
            and version_of(tensor) == self._version
            and not self._was_changed()
        )

    def join(self, tensor: Tensor, layout: Layout) -> bool:
        """Hold this tensor too, and say whether the bytes must be sent for its sake.

        A gap between the earlier tensors' elements may have been filled unseen, by a raw kernel or
        through an alias with a version of its own (as in `LSTMCell`).
        """
        if any(covers(member, layout) for member in self._members):
            return False
        self._members.append(layout)
        while self._replicas:
            self._replicas[-1].discard()
            self._replicas.pop()
        self._replica, self._fetched = None, False
        self._data = self._bytes_in(tensor.untyped_storage())
        self._stream = current_stream(tensor)
        return True

    def send(self) -> None:
        if self._replica is None and self._data is not None:
            self._sent_from = _address(self._data)
            with bookkeeping(self._data):
                replica = self._store.new_replica(self._data.device)
                self._replicas.append(replica)
                replica.write(self._data, self._stream)
            self._replica = replica

    def release(self) -> None:
        """Give up the device memory, once the store has the bytes."""
        if self._data is None or self._replica is None or self._stays:
            return
        if self._fetched:
            self._await_read(self._data, self._replica)
        else:
            # This is the only good copy if the write fails, or the tensor changed or moved under it.
            self._stays = True
            if self._was_changed() or _address(self._data) != self._sent_from:
                return
            self._replica.wait(self._data)
            self._stays = False
        self._data = None

    def fetch(self) -> None:
        """Start to bring the bytes back, unless something else has kept them on the device."""
        if self._data is not None or self._replica is None:
            return
        origin = self._origin()
        if origin is not None and origin.nbytes() >= self.extent.stop and not self._was_changed():
            self._data, self._fetched = self._bytes_in(origin), False
        else:
            with bookkeeping(self._witness):
                data = self._witness.new_empty(self.nbytes, dtype=torch.uint8)
                self._replica.read(data)
            self._data, self._fetched = data, True

    def tensor(self, layout: Layout) -> Tensor:
        self.fetch()
        assert self._data is not None
        if not self._fetched:
            return view(layout, self._witness, self._data.untyped_storage())
        assert self._replica is not None
        self._await_read(self._data, self._replica)
        return view(layout, self._witness, self._data.untyped_storage(), -self.extent.start)

    def _await_read(self, data: Tensor, replica: Replica) -> None:
        try:
            replica.wait(data)
        except CkconfError:
            self._data = None
            raise

    def _was_changed(self) -> bool:
        return version_of(self._witness) != self._witnessed

    def _bytes_in(self, storage: torch.UntypedStorage) -> Tensor:
        layout = Layout((self.nbytes,), (1,), self.extent.start, torch.uint8, self._witness.device)
        return view(layout, self._witness, storage)


def _clean_up(replicas: list[Replica], entry: LedgerEntry) -> None:
    for replica in replicas:
        replica.discard()
    entry.close()


def _address(data: Tensor) -> int:
    return 0 if is_fake(data) else address_of(data)
