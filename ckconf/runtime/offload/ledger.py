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


class Entry:
    """One stored copy, as booked in the accounts that were open when it was sent and in `own`."""

    def __init__(self, kind: Kind, nbytes: int, own: OffloadedBytes) -> None:
        self._kind = kind
        self._nbytes = nbytes
        self._accounts = (own, *_watching)
        with _lock:
            for account in self._accounts:
                account.sent[kind] += nbytes
                account.held[kind] += nbytes
                account.peak[kind] = max(account.peak[kind], account.held[kind])

    def __del__(self) -> None:
        with _lock:
            for account in self._accounts:
                account.held[self._kind] -= self._nbytes
