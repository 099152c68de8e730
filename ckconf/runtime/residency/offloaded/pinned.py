"""Pinned memory in exact sizes. torch's pool rounds up to a power of two, so weights share slabs."""

import weakref
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from ckconf.devices.link import Link
from ckconf.errors import CkconfError
from ckconf.runtime.residency.offloaded.room import WEIGHTS, Need, require_host_memory

_ALIGNMENT = 512
_SMALL_SLAB = 64 << 20
_MOST_IN_A_SLAB = 32  # weights of one size. The rest of a slab is then under a 32nd of it.

_Slab = weakref.ref[torch.UntypedStorage]


class Slabs:
    """Hands out ranges of slabs. A slab goes back to torch's pool with the last range in it."""

    def __init__(self, link: Link, need: Need = WEIGHTS) -> None:
        self._link, self._need = link, need
        self._ends: dict[_Slab, int] = {}  # how far each is filled
        self._vacant: defaultdict[int, list[tuple[_Slab, int]]] = defaultdict(list)  # by size
        self._leases: dict[_Slab, tuple[_Slab, int, int]] = {}
        self._returned: list[_Slab] = []

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes() for slab, _ in self._live())

    def take(self, nbytes: int, expected: int) -> tuple[Tensor, torch.UntypedStorage]:
        """The range as a view of its slab, which torch's pool follows through copies, and as a storage.

        It is taken for as long as that storage lives. `expected` counts these bytes and those still to come.
        """
        size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        slab, start = self._vacated(size) or self._unused(size, expected)
        lease = slab[start : start + nbytes]
        self._leases[weakref.ref(lease, self._returned.append)] = weakref.ref(slab), start, size
        return bytes_of(slab)[start : start + nbytes], lease

    def _live(self) -> list[tuple[torch.UntypedStorage, int]]:
        return [
            (slab, end) for reference, end in list(self._ends.items()) if (slab := reference()) is not None
        ]

    def _vacated(self, size: int) -> tuple[torch.UntypedStorage, int] | None:
        while self._returned:
            reference, start, length = self._leases.pop(self._returned.pop())
            self._vacant[length].append((reference, start))
        while self._vacant[size]:
            reference, start = self._vacant[size].pop()
            if (slab := reference()) is not None:
                for stream in (self._link.inbound, self._link.outbound):  # the last tenant's copies
                    stream.synchronize()
                return slab, start
        return None

    def _unused(self, size: int, expected: int) -> tuple[torch.UntypedStorage, int]:
        live = self._live()
        found = next(((slab, end) for slab, end in live if end + size <= slab.nbytes()), None)
        slab, start = found or (self._new(size, expected - sum(s.nbytes() - end for s, end in live)), 0)
        self._ends[weakref.ref(slab, partial(_forget, self._ends))] = start + size
        return slab, start

    def _new(self, size: int, expected: int) -> torch.UntypedStorage:
        nbytes = 1 << (size - 1).bit_length()
        while 2 * nbytes <= expected and (nbytes < _SMALL_SLAB or nbytes % size > nbytes // _MOST_IN_A_SLAB):
            nbytes *= 2
        require_host_memory(nbytes, self._need)
        try:
            return self._link.pinned(nbytes).untyped_storage()
        except RuntimeError as error:
            raise CkconfError(
                f"{self._need.key}: cpu could not pin {nbytes:,} bytes of host memory, after "
                f"{self.nbytes:,}: {str(error).splitlines()[0]}. {self._need.way_out}."
            ) from error


def _forget(ends: dict[_Slab, int], slab: _Slab) -> None:
    ends.pop(slab, None)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
