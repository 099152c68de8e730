"""Keeps a GPU allocator's cache as the estimates assume it."""

from collections.abc import Hashable

import torch

from ckconf.devices.gauges import empty_cache
from ckconf.supervision.batches import Extents

_LIKE_A_DECODING_STEP = 1.1


class Cache:
    """An estimate follows one batch, repeated. After batches of other sizes the cache is cut up otherwise.

    So where room is short, it is emptied between unlike batches, as the allocator does when it runs out.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: dict[Hashable, Extents] = {}
        self._gradients: bool | None = None

    def is_for_another(self, extents: Extents, gradients: bool, may_be_decoding: bool) -> bool:
        """Whether this batch is unlike the one that the cache was last emptied for."""
        if self._device.type != "cuda":
            return False
        if gradients != self._gradients:
            self._latest, self._gradients = {}, gradients
        known, alike = self._latest.get(extents.kind), _LIKE_A_DECODING_STEP if may_be_decoding else 1
        if known is not None and max(extents.growth(known), known.growth(extents)) <= alike:
            return False
        self._latest[extents.kind] = extents
        return True

    def empty(self) -> int:
        """Gives the free bytes that are left, stranded between tensors that last."""
        empty_cache(self._device)
        allocator = torch.get_device_module(self._device)
        return allocator.memory_reserved(self._device) - allocator.memory_allocated(self._device)
