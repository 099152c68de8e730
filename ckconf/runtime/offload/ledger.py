"""Counts the bytes that wait in each store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from ckconf.runtime.offload.finalizer import finalizer

Kind = Literal["cpu", "disk"]


def _zeros() -> dict[Kind, int]:
    return {"cpu": 0, "disk": 0}


@dataclass(eq=False)
class OffloadedBytes:
    """Bytes by kind of store: there now, there at most, and sent there in all."""

    held: dict[Kind, int] = field(default_factory=_zeros)
    peak: dict[Kind, int] = field(default_factory=_zeros)
    sent: dict[Kind, int] = field(default_factory=_zeros)
    copied: int = 0  # on the host now, of tensors that also stay on their device
    host_peak: int = 0  # of those and what is offloaded there

    def note_peaks(self) -> None:
        self.peak = {kind: max(peak, self.held[kind]) for kind, peak in self.peak.items()}
        self.host_peak = max(self.host_peak, self.held["cpu"] + self.copied)


# Not thread-local: autograd runs a GPU's backward on a thread of its own.
_watching: list[OffloadedBytes] = []
_lock = threading.RLock()


@contextmanager
def offloaded_bytes() -> Iterator[OffloadedBytes]:
    """Count what is offloaded inside the block, from real or fake tensors."""
    account = OffloadedBytes()
    _watching.append(account)
    try:
        yield account
    finally:
        _watching.remove(account)


def booked_copy(nbytes: int) -> object:
    """Counts a host copy in the open accounts, until the result is freed."""
    with _lock:
        accounts = list(_watching)
        for account in accounts:
            account.copied += nbytes
            account.note_peaks()

    def release() -> None:
        with _lock:
            while accounts:
                accounts.pop().copied -= nbytes

    return finalizer(release)


class LedgerEntry:
    """One stored copy, as booked in `own` and in the accounts that are open when it is sent."""

    def __init__(self, kind: Kind, own: OffloadedBytes) -> None:
        self._kind = kind
        self._own = own
        self._booked: list[tuple[OffloadedBytes, int]] = []

    def open(self, nbytes: int) -> None:
        with _lock:
            for account in (self._own, *_watching):
                account.sent[self._kind] += nbytes
                account.held[self._kind] += nbytes
                self._booked.append((account, nbytes))
                account.note_peaks()

    def close(self) -> None:
        with _lock:
            while self._booked:
                account, nbytes = self._booked[-1]
                account.held[self._kind] -= nbytes
                del self._booked[-1]
