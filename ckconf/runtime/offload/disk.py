"""The `disk` store: a file for each storage, written and read by a background thread."""

import ctypes
import errno
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from ckconf._torch.tensors import address_of
from ckconf.errors import CkconfError
from ckconf.runtime.offload import host
from ckconf.runtime.offload.directory import PrivateDirectory, default_parent
from ckconf.runtime.offload.worker import Job, Worker


class DiskStore:
    """Belongs to the process that made it: a fork neither uses its files nor removes them."""

    def __init__(self, parent: Path | None) -> None:
        self._parent = default_parent() if parent is None else Path(parent).expanduser()
        try:
            self._directory = PrivateDirectory(self._parent)
        except OSError as error:
            raise self.failure("make a directory", error) from error
        self.worker = Worker()
        self._pid = os.getpid()
        self._names = itertools.count()
        self._files: set[Path] = set()
        self._open = weakref.finalize(self, _close, self._pid, self.worker, self._directory)

    @property
    def is_usable(self) -> bool:
        return self._pid == os.getpid() and self._open.alive

    def write(self, data: Tensor) -> "_File":
        path = self._directory.path / str(next(self._names))
        file = _File(self, path, data)
        self._files.add(path)
        return file

    def delete(self, path: Path) -> None:
        job = self.worker.submit(partial(path.unlink, missing_ok=True))
        self._files.discard(path)
        if not self._files:  # a step leaves no work behind, and no file
            self.worker.wait(job)

    def failure(self, action: str, error: OSError) -> CkconfError:
        return CkconfError(
            f"offload: disk could not {action} in {self._parent}: {error.strerror or error}. "
            "Set the offload directory, or TMPDIR, to a writable directory with room, or offload less."
        )


def _close(pid: int, worker: Worker, directory: PrivateDirectory) -> None:
    if pid == os.getpid():
        try:
            worker.stop()
        finally:
            directory.remove()


class _File:
    """A GPU's bytes pass through pinned memory, which is held only while they do."""

    def __init__(self, store: DiskStore, path: Path, data: Tensor) -> None:
        self._store = store
        self._path = path
        self._link = host.link_for(data.device)
        self._stage: host.HostCopy | None = None
        if self._link is None:
            self._begin("write", partial(_write, path, [data]))
        else:
            self._stage = host.HostCopy(self._link, data)
            self._begin("write", partial(_write, path, self._stage.pieces, self._stage.start_out(data)))

    def read(self, data: Tensor) -> None:
        if self._link is None:
            self._begin("read back", partial(_read, self._path, [data]))
        else:
            self._stage = host.HostCopy(self._link, data)
            self._begin("read back", partial(_read_to_device, self._path, self._stage, data))

    def wait(self, data: Tensor) -> None:
        self._require_usable()
        self._store.worker.wait(self._job)
        if self._stage is not None and self._stage.done is not None:
            self._stage.wait(data)
            self._stage.pieces = []
        error = self._job.error
        if isinstance(error, OSError):
            raise self._store.failure(f"{self._action} {data.numel():,} bytes", error) from error
        if error is not None:
            raise CkconfError(f"offload: disk could not {self._action} a tensor: {error}") from error

    def discard(self) -> None:
        if self._store.is_usable:
            self._job.cancel()
            self._store.worker.wait(self._job)
            if self._stage is not None:
                self._stage.release()
            self._store.delete(self._path)

    def _begin(self, action: str, work: Callable[[], None]) -> None:
        self._require_usable()
        self._action = action
        self._job: Job = self._store.worker.submit(work)

    def _require_usable(self) -> None:
        if not self._store.is_usable:
            raise CkconfError("offload: disk needs backward to run in the process that ran forward.")


def _bytes_of(data: Tensor) -> memoryview:
    # Tensor.numpy() would forbid, for good, any resizing of the user's storage.
    return memoryview((ctypes.c_char * data.numel()).from_address(address_of(data)))


def _write(path: Path, pieces: Sequence[Tensor], filled: host.Event | None = None) -> None:
    if filled is not None:
        filled.synchronize()
    # Unbuffered, so that only the kernel reads the memory, and a storage resized meanwhile crashes nothing.
    with path.open("wb", buffering=0) as file:
        for piece in pieces:
            rest = _bytes_of(piece)
            while rest:
                rest = rest[file.write(rest) :]


def _read(path: Path, pieces: Sequence[Tensor]) -> None:
    with path.open("rb") as file:
        for piece in pieces:
            if file.readinto(_bytes_of(piece)) != piece.numel():
                raise OSError(errno.EIO, "the file is shorter than what was written")


def _read_to_device(path: Path, stage: host.HostCopy, data: Tensor) -> None:
    _read(path, stage.pieces)
    stage.start_in(data)
