"""The `disk` store: a file for each storage, written and read by a background thread."""

import ctypes
import errno
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ckconf._torch.tensors import address_of
from ckconf.devices.link import Event, Link, Stream
from ckconf.errors import CkconfError
from ckconf.runtime.offload import host
from ckconf.runtime.offload.directory import PrivateDirectory, default_parent
from ckconf.runtime.offload.worker import DiskTask, Worker

_NEEDS_ROOM = "a writable directory with room, or offload less"
_NEEDS_NO_CLEANER = "a directory whose files no other program changes or removes"


class DiskStore:
    """Belongs to the process that made it: a fork neither uses its files nor removes them."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = default_parent() if parent is None else Path(parent).expanduser()
        try:
            self.directory = PrivateDirectory(self._parent)
        except OSError as error:
            raise self.failure("make a directory", error) from error
        self.worker = Worker()
        self._pid = os.getpid()
        self._names = itertools.count()
        self.files: set[Path] = set()
        self._open = weakref.finalize(self, _close, self._pid, self.worker, self.directory)

    @property
    def is_usable(self) -> bool:
        return self._pid == os.getpid() and self._open.alive

    def new_replica(self, device: torch.device) -> "_File":
        return _File(self, self.directory.path / str(next(self._names)), host.link_for(device))

    def delete(self, path: Path) -> None:
        job = DiskTask(partial(path.unlink, missing_ok=True))
        self.worker.submit(job)
        self.files.discard(path)
        if not self.files:  # a step leaves no work behind, and no file
            self.worker.wait(job)

    def failure(self, action: str, error: OSError, advice: str = _NEEDS_ROOM) -> CkconfError:
        return CkconfError(
            f"offload: disk could not {action} in {self._parent}: {error.strerror or error}. "
            f"Set the offload directory, or TMPDIR, to {advice}."
        )


def _close(pid: int, worker: Worker, directory: PrivateDirectory) -> None:
    if pid == os.getpid():
        try:
            worker.stop()
        finally:
            directory.remove()


class _File:
    """A GPU's bytes pass through pinned memory, which is held only while they do."""

    def __init__(self, store: DiskStore, path: Path, link: Link | None) -> None:
        self._store = store
        self._path = path
        self._link = link
        self._stage: host.PinnedCopy | None = None
        self._job: DiskTask | None = None
        self._is_read = False

    def write(self, data: Tensor, stream: Stream | None) -> None:
        self._store.files.add(self._path)
        pieces, filled = [data], None
        if self._link is not None:
            self._stage = host.PinnedCopy(self._link, data, home=stream)
            pieces, filled = self._stage.pieces, self._stage.start_out()
        self._begin(partial(_write_out, self._store.directory, self._path, pieces, self._link, filled))

    def read(self, data: Tensor) -> None:
        self._end_transfer()
        self._is_read = True
        if self._link is None:
            self._begin(partial(_read, self._path, [data]))
        else:
            self._stage = host.PinnedCopy(self._link, data)
            self._begin(partial(_read_to_device, self._path, self._stage, self._link))

    def wait(self, data: Tensor) -> None:
        self._require_usable()
        assert self._job is not None
        self._store.worker.wait(self._job)
        if self._stage is not None:
            self._stage.wait(data)
            self._stage.pieces = []
        error = self._job.error
        action, advice = ("read back", _NEEDS_NO_CLEANER) if self._is_read else ("write", _NEEDS_ROOM)
        if isinstance(error, OSError):
            raise self._store.failure(f"{action} {data.numel():,} bytes", error, advice) from error
        if error is not None:
            raise CkconfError(f"offload: disk could not {action} a tensor: {error}") from error

    def discard(self) -> None:
        if self._store.is_usable:
            self._end_transfer()
            self._store.delete(self._path)

    def _begin(self, work: Callable[[], None]) -> None:
        self._require_usable()
        self._job = DiskTask(work)
        self._store.worker.submit(self._job)

    def _end_transfer(self) -> None:
        if self._job is not None:
            self._job.cancel()
        if self._stage is not None:
            self._stage.release()

    def _require_usable(self) -> None:
        if not self._store.is_usable:
            raise CkconfError("offload: disk needs backward to run in the process that ran forward.")


def _bytes_of(data: Tensor) -> memoryview:
    # Tensor.numpy() would forbid, for good, any resizing of the user's storage.
    return memoryview((ctypes.c_char * data.numel()).from_address(address_of(data)))


def _write_out(
    directory: PrivateDirectory, path: Path, pieces: Sequence[Tensor], link: Link | None, filled: Event
) -> None:
    if link is not None:
        link.select_device()
        filled.synchronize()
    try:
        directory.check_owner()
        _write(path, pieces)
    except FileNotFoundError:
        directory.make_again()
        _write(path, pieces)


def _write(path: Path, pieces: Sequence[Tensor]) -> None:
    # Unbuffered, so that only the kernel reads the memory, and a storage resized meanwhile crashes nothing.
    with path.open("wb", buffering=0) as file:
        for piece in pieces:
            write_bytes(file, piece)


def write_bytes(file: IO[bytes], data: Tensor) -> None:
    rest = _bytes_of(data)
    while rest:
        rest = rest[file.write(rest) :]


def _read(path: Path, pieces: Sequence[Tensor]) -> None:
    with path.open("rb") as file:
        for piece in pieces:
            if file.readinto(_bytes_of(piece)) != piece.numel():
                raise OSError(errno.EIO, "the file is shorter than what was written")


def _read_to_device(path: Path, stage: host.PinnedCopy, link: Link) -> None:
    _read(path, stage.pieces)
    link.select_device()
    stage.start_in()
