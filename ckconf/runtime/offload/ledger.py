"""Counts the bytes that wait in each store."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["cpu", "disk"]


def _zeros() -> dict[Kind, int]:
    return {"cpu": 0, "disk": 0}


@dataclass(eq=False)
class OffloadedBytes:
    """Bytes by kind of store: there now, there at most, and sent there in all."""

    held: dict[Kind, int] = field(default_factory=_zeros)
    peak: dict[Kind, int] = field(default_factory=_zeros)
    sent: dict[Kind, int] = field(default_factory=_zeros)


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
                account.peak[self._kind] = max(account.peak[self._kind], account.held[self._kind])

    def close(self) -> None:
        with _lock:
            while self._booked:
                account, nbytes = self._booked[-1]
                account.held[self._kind] -= nbytes
                del self._booked[-1]
