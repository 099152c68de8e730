"""The other processes of a distributed job: whether a call communicates with them, and ending them all.

A rank that a refusal ends leaves the others waiting in a collective, and NCCL waits there until its timeout.
So that rank writes the message to the store where the ranks met, and a thread in each of the others watches
for it. A refusal that the program catches ends nothing.
"""

import _thread
import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ckconf._torch.sharding import collectives_begun, default_store, group_named
from ckconf.errors import CkconfError

_MESSAGE, _READERS = "ckconf/refusal", "ckconf/refusal/readers"
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 10.0  # for a rank to end by itself, as it does once gloo misses the other

_collectives_seen = 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def has_other_ranks() -> bool:
    return world_size() > 1


def collectives_so_far() -> int:
    """A number that changes when this process communicates."""
    return collectives_begun() + _collectives_seen if has_other_ranks() else 0


def note_collective() -> None:
    """For a dispatch mode that sees one, since no group counts NCCL's sends or symmetric memory's ops."""
    global _collectives_seen
    _collectives_seen += 1


class _Watcher:
    """Watches one process group's store, until that group is destroyed."""

    def __init__(self) -> None:
        world: Any = dist.group.WORLD
        self.group, self._name = id(world), world.group_name
        self._rank, self._others, self._pid = dist.get_rank(), dist.get_world_size() - 1, os.getpid()
        # A connection of its own, since the group's is locked while the program waits for a key.
        self._store = default_store().clone()
        self._stop, self._stopped = threading.Event(), threading.Event()
        atexit.register(self._at_exit)
        # Not a `Thread`, which would make replays allow for another drawer of random numbers.
        _thread.start_new_thread(self._watch, ())

    def announce(self, error: CkconfError) -> None:
        """Tell the other ranks, and give them time to print it, since this process may host the store."""
        self.stop()
        with suppress(RuntimeError):  # the store has gone with its host
            message = f"rank {self._rank} has stopped the job. {type(error).__name__}: {error}"
            if self._store.compare_set(_MESSAGE, "", message).decode() != message:
                self._store.add(_READERS, 1)
                return
            deadline = time.monotonic() + 3 * _POLL_SECONDS
            while self._store.add(_READERS, 0) < self._others and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 20)

    def stop(self) -> None:
        self._stop.set()
        self._stopped.wait(_POLL_SECONDS)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not self._stop.is_set():
            error = _refusal_behind(getattr(sys, "last_value", None))
            self.stop() if error is None or hasattr(sys, "ps1") else self.announce(error)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            # By name, since an estimate has a default group of its own.
            while not self._stop.wait(_POLL_SECONDS) and id(group_named(self._name)) == self.group:
                if self._store.check([_MESSAGE]):
                    message = self._store.get(_MESSAGE).decode()
                    print(f"ckconf, on rank {self._rank}: {message}", file=sys.stderr, flush=True)
                    self._store.add(_READERS, 1)
                    if not self._stop.wait(_GRACE_SECONDS):
                        os._exit(1)  # no exception reaches a thread that waits for NCCL
        self._stopped.set()


_watcher: _Watcher | None = None


def watch_for_refusals() -> None:
    """From now on, end this process if a refusal ends another rank, and the others if one ends this."""
    global _watcher
    if not has_other_ranks() or dist.get_backend() == "fake":
        return
    if _watcher is None or _watcher.group != id(dist.group.WORLD):
        if _watcher is not None:
            _watcher.stop()
        with suppress(RuntimeError):  # a store that cannot be cloned
            _watcher = _Watcher()


def announce_refusal(error: BaseException) -> None:
    """For a program that reports an error itself, and is about to exit because of it."""
    if _watcher is not None and (refusal := _refusal_behind(error)) is not None:
        _watcher.announce(refusal)


def _refusal_behind(error: Any) -> CkconfError | None:
    while error is not None and not isinstance(error, CkconfError):
        error = error.__cause__
    return error
