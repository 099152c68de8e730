"""A copy of a tensor that costs its device no memory, to tell whether something writes to the tensor."""

import sys
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from ckconf._torch.tensors import copy_on_write, end_copy_on_write, hidden_from_modes, share_memory_still
from ckconf.runtime.fingerprint import fingerprint
from ckconf.runtime.tensors import ByStorage, duplicate, is_parameter_itself

# Up to this size, a tensor costs less to copy than to watch.
SMALL_BYTES = 4096
_CHEAP_COPY_BYTES = 1 << 18


class _Lease:
    """Lives as long as any probe shares a storage's memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())

    def __del__(self) -> None:
        if not sys.is_finalizing() and (storage := self._storage()) is not None:
            end_copy_on_write(storage)


_leases: ByStorage[weakref.ref[_Lease]] = ByStorage()


def _lease_on(tensor: Tensor) -> _Lease:
    known = _leases.find(tensor)
    lease = None if known is None else known()
    if lease is None:
        lease = _Lease(tensor)
        _leases.add(tensor, weakref.ref(lease))
    return lease


class Probe:
    """Lazy on a CPU, and in host memory elsewhere."""

    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        lazy = _lazy_copy(tensor)
        self._copy = lazy if lazy is not None else duplicate(tensor, torch.device("cpu"))
        self._lease = None if lazy is None else _lease_on(tensor)
        self._contents = fingerprint(tensor) if lazy is None else None

    def __del__(self) -> None:
        vars(self).pop("_copy", None)  # before the lease, which would otherwise have to copy the storage

    def is_free(self, tensor: Tensor) -> bool:
        """Whether keeping the probe beside the tensor takes no more of the device's memory."""
        return not tensor.is_cpu or self._shares_with(tensor)

    def differs_from(self, tensor: Tensor) -> bool:
        if self._shares_with(tensor):
            return False
        before, now = self._contents or fingerprint(self._copy), fingerprint(tensor)
        return before is not None and now is not None and not before.equals(now)

    def contents(self) -> Tensor:
        return self._copy if self._device.type == "cpu" else duplicate(self._copy, self._device)

    def _shares_with(self, tensor: Tensor) -> bool:
        return self._lease is not None and share_memory_still(tensor, self._copy)


def is_cheap_to_probe(tensor: Tensor) -> bool:
    return tensor.is_cpu and (tensor.nbytes <= _CHEAP_COPY_BYTES or _can_share(tensor))


def _can_share(tensor: Tensor) -> bool:
    # A write moves the tensor to new memory, which would cut it off from whoever shares the old.
    storage = tensor.untyped_storage()
    return tensor.is_cpu and storage.resizable() and not storage.is_shared()


def _lazy_copy(tensor: Tensor) -> Tensor | None:
    if tensor.nbytes <= SMALL_BYTES or not _can_share(tensor):
        return None
    if (
        is_parameter_itself(tensor)
        and torch.distributed.is_available()
        and torch.distributed.is_initialized()
    ):
        return None  # FSDP resizes a weight's storage, which torch cannot do to a shared one
    with hidden_from_modes(), suppress(RuntimeError):  # mapped and shared memory cannot do it
        return copy_on_write(tensor.detach())
    return None
