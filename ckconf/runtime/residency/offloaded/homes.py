"""Where the bytes of an offloaded storage wait, and how they get to the device and back."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ckconf._torch.tensors import address_of, is_fake
from ckconf.devices.cuda.queue import HostPass
from ckconf.devices.link import Event, Link, Stream
from ckconf.errors import CkconfError
from ckconf.runtime.layout import Layout
from ckconf.runtime.offload import host
from ckconf.runtime.offload.directory import default_parent, warn_if_in_ram
from ckconf.runtime.offload.disk import write_bytes
from ckconf.runtime.offload.host import PinnedCopy
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.offload.stores import Nowhere, fakes_are_cuda, tasks_of
from ckconf.runtime.offload.worker import DiskTask, Worker
from ckconf.runtime.residency.offloaded.pinned import Slabs, bytes_of
from ckconf.runtime.residency.offloaded.room import WEIGHTS, Need, require_disk, require_host_memory
from ckconf.runtime.tensors import unseen

_CPU_ALIGNMENT = 64  # a CPU's kernels round by it, and weights that were mapped from a checkpoint may lack it
_WRITTEN_AT_ONCE = 64 << 20
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs. `mmap` lacks it.

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork, after_in_child=_count_fork)


class Home:
    """By default, memory that a CPU computes on. `data` is what `fetch` gave: the bytes on the device."""

    is_direct = True  # `data` is the home itself

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def bytes(self) -> Tensor:
        return bytes_of(self.storage)

    def fetch(self) -> Tensor:
        """Start to bring the bytes to the device."""
        return self.bytes()

    def wait(self, data: Tensor) -> None:
        """Order what the caller queues next after the fetch."""

    def before_write(self) -> None:
        """Make it safe to write, as by ordering what the caller queues next after a `save` under way."""

    def save(self, data: Tensor, stream: Stream | None) -> None:
        """Write back `data`, which work on `stream` has changed."""

    def release(self) -> None:
        """Make it safe to free `data`. It may be called twice, and never fails."""

    def settle(self) -> None:
        """Wait until the host may read `storage`."""

    def settle_reads(self) -> None:
        """After `settle`, wait until the host may also write to it."""

    def page_out(self) -> None:
        """The host is done with `storage` for now."""

    def for_keeps(self, on_host: Tensor, device: torch.device) -> Tensor:
        """The bytes in ordinary memory, for a tensor that is offloaded no longer."""
        return on_host.to(device, copy=True)


class InPlace(Home):
    """A CPU tensor's own memory."""

    def __init__(self, source: Tensor) -> None:
        start = int(source.storage_offset())
        super().__init__(source.untyped_storage()[start : start + source.numel()])
        self._whole, self._layout = source.untyped_storage(), Layout.of(source)

    def for_keeps(self, on_host: Tensor, device: torch.device) -> Tensor:
        return self._layout.on(self._whole)


class MappedFile(Home):
    """A file without a name, so no cleaner can remove it and it goes when the process does.

    A fork leaves both processes with the one file. Each takes a copy before its first write, and maps that at
    the same address, so every tensor follows. The old file goes when neither has it mapped.
    """

    def __init__(self, store: "Store", source: Tensor, lead: int = 0) -> None:
        """`lead` bytes of the file come before those of `source`."""
        self._store, self._lead, self._forks = store, lead, _forks
        with store.file_with(source, lead) as file:
            if os.name == "nt":  # where a temporary file cannot be opened a second time
                whole = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).untyped_storage()
            else:
                whole = torch.UntypedStorage.from_file(file.name, True, lead + source.numel())  # type: ignore[assignment]
        super().__init__(whole[lead:])

    def before_write(self) -> None:
        if self._forks != (forks := _forks):
            with unseen(False), self._store.file_with(self.bytes(), self._lead) as file:
                _map_over(self.storage.data_ptr() - self._lead, self._lead + self.storage.nbytes(), file)
            self._forks = forks

    def fetch(self) -> Tensor:
        _advise(self.storage, "MADV_WILLNEED")
        return self.bytes()

    def release(self) -> None:
        self.page_out()

    def page_out(self) -> None:
        _advise(self.storage, "MADV_DONTNEED")  # of a shared mapping, this loses no write


class Pageable(Home):
    """Ordinary host memory, for a GPU's tensor that seldom goes there. The host waits for each copy."""

    is_direct = False

    def __init__(self, storage: torch.UntypedStorage, device: torch.device) -> None:
        super().__init__(storage)
        self._device = device

    def fetch(self) -> Tensor:
        return self.bytes().to(self._device, copy=True)

    def save(self, data: Tensor, stream: Stream | None) -> None:
        if stream is not None:  # else the model has been moved to the CPU since
            stream.synchronize()
        self.bytes().copy_(data)


class Pinned(Home):
    is_direct = False
    _copy: PinnedCopy | None = None
    _saved: Event | None = None
    _fetched: Event | None = None
    _saver: Stream | None = None  # while `_copy` is outbound, the stream whose work it follows

    def __init__(
        self, link: Link, device: torch.device, in_slab: Tensor, lease: torch.UntypedStorage
    ) -> None:
        super().__init__(lease)
        self._link, self._device, self._in_slab = link, device, in_slab

    def fetch(self) -> Tensor:
        self.release()
        data = torch.empty_like(self._in_slab, device=self._device)
        if self._saved is not None:
            self._link.inbound.wait_event(self._saved)
        self._copy, self._saver = PinnedCopy(self._link, data, [self._in_slab]), None
        self._fetched = self._copy.start_in()
        return data

    def wait(self, data: Tensor) -> None:
        # The stream that made the bytes may read them while they leave, as DDP does a gradient.
        if self._copy is not None and (self._saver is None or self._saver != self._link.compute_stream()):
            self._copy.wait(data)

    def before_write(self) -> None:
        self.release()

    def save(self, data: Tensor, stream: Stream | None) -> None:
        self.release()
        self._copy = PinnedCopy(self._link, data, [self._in_slab], stream)
        self._saver = stream
        self._saved = self._copy.start_out()

    def release(self) -> None:
        if self._copy is not None:
            self._copy.release()

    def settle(self) -> None:
        if self._saved is not None:
            self._saved.synchronize()
            self._saved = None

    def settle_reads(self) -> None:
        if self._fetched is not None:
            self._fetched.synchronize()
            self._fetched = None


class StagedFile(MappedFile):
    """A GPU's file. A thread copies it to pinned memory, which is held only while the bytes pass."""

    is_direct = False
    _stage: PinnedCopy | None = None
    _job: DiskTask | None = None

    def __init__(self, link: Link, device: torch.device, store: "Store", source: Tensor) -> None:
        super().__init__(store, source)
        self._link, self._device = link, device

    def fetch(self) -> Tensor:
        self.release()
        data = torch.empty_like(super().fetch(), device=self._device)
        self._stage = PinnedCopy(self._link, data)
        self._job = DiskTask(partial(_stage_in, self.storage, self._stage, self._link))
        _worker(os.getpid()).submit(self._job)
        return data

    def wait(self, data: Tensor) -> None:
        assert self._job is not None and self._stage is not None
        self._job.wait()
        self._stage.wait(data)
        self._stage.pieces = []
        if (error := self._job.error) is not None:
            raise CkconfError(f"offload_weights: disk could not bring a weight back: {error}") from error

    def save(self, data: Tensor, stream: Stream | None) -> None:
        assert stream is not None
        self.before_write()  # the fork may have come since the op
        stream.synchronize()
        self.bytes().copy_(data)
        self.page_out()

    def release(self) -> None:
        if self._job is not None:
            self._job.cancel()
        if self._stage is not None:
            self._stage.release()
            self._stage.pieces = []


class Unreal(Home):
    """Of a tensor without data. With `is_direct`, it takes none of the memory that an estimate counts."""

    def __init__(
        self, source: Tensor, kind: Kind = "cpu", *, is_direct: bool = False, nbytes: int = 0
    ) -> None:
        super().__init__(torch.UntypedStorage(nbytes or source.numel(), device="meta"))
        self.is_direct, self._like, self._values = is_direct, source.new_empty(0), Nowhere(kind)
        self._is_leaving = False
        self._kept = source if is_direct else None
        self._label = source.weight_label() if hasattr(source, "weight_label") else None
        if not nbytes:
            self._values.remember(source)
        if is_direct and kind == "disk" and hasattr(source, "leave_ledger"):
            source.leave_ledger()

    def of_size(self, nbytes: int) -> "Unreal":
        """Another that is off the device, and of whose values nothing is known."""
        return Unreal(self._like, nbytes=nbytes)

    def bytes(self) -> Tensor:
        return self._new_data(self._values.recall)

    def fetch(self) -> Tensor:
        self._is_leaving = False
        return self._new_data(self._values.read)

    def wait(self, data: Tensor) -> None:
        if not self._is_leaving:  # bytes may be read while they leave
            self.release()

    def before_write(self) -> None:
        self.release()

    def release(self) -> None:
        self._values.discard()

    def note_host_pass(self, nbytes: int) -> None:
        """Tells an estimate of an op that the host would run on this home's bytes, among others."""
        tasks_of(self._like).append(HostPass(nbytes))

    def _new_data(self, fill: Callable[[Tensor], None]) -> Tensor:
        if self._kept is not None:
            return self._kept
        fill(data := self._like.new_empty(self.storage.nbytes()))
        if self._label is not None:
            data.take_label(self._label)  # type: ignore[attr-defined]
        return data

    def save(self, data: Tensor, stream: Stream | None) -> None:
        self._is_leaving = True
        self._values.write(data, None)


class Store:
    """Makes the homes of one kind."""

    def __init__(self, kind: Kind, directory: Path | None, need: Need = WEIGHTS) -> None:
        self.kind, self.directory, self._need = kind, directory, need
        self._slabs: dict[Link, Slabs] = {}
        self._folder: Path | None = None

    @property
    def pinned_bytes(self) -> int:
        return sum(slabs.nbytes for slabs in self._slabs.values())

    def require_room(self, sizes: list[tuple[torch.device, int]]) -> None:
        """For storages of these devices and sizes."""
        if self.kind == "cpu":
            if nbytes := sum(size for device, size in sizes if host.link_for(device) is not None):
                require_host_memory(nbytes, self._need)
        elif sizes:
            with self._explained():
                require_disk(self._made_folder(), sum(size for _, size in sizes))

    def home_for(self, source: Tensor, device: torch.device, expected: int) -> Home:
        """A home with the bytes of `source`, for a tensor on `device`. A CPU's `cpu` home is `source` itself.

        `expected` counts these bytes and those that are about to follow.
        """
        link = host.link_for(device)
        if is_fake(source):
            is_direct = link is None and not fakes_are_cuda.get()
            return Unreal(source, self.kind, is_direct=is_direct)
        if self.kind == "disk":
            if link is None:
                return MappedFile(self, source, address_of(source) % _CPU_ALIGNMENT)
            return StagedFile(link, device, self, source)
        if link is None:
            return InPlace(source)
        home = self.pinned_home(source.numel(), device, expected)
        if source.device == device:
            home.save(source, None)
            home.release()
        else:
            home.bytes().copy_(source)
        return home

    def pinned_home(self, nbytes: int, device: torch.device, expected: int) -> Home:
        """An empty one."""
        link = host.link_for(device)
        assert link is not None
        slabs = self._slabs.get(link) or self._slabs.setdefault(link, Slabs(link, self._need))
        return Pinned(link, device, *slabs.take(nbytes, expected))

    @contextmanager
    def file_with(self, source: Tensor, lead: int) -> Iterator[IO[bytes]]:
        """To be mapped in the block. It is written first, so that a full disk is an error, not a signal."""
        with (
            self._explained(),
            tempfile.NamedTemporaryFile(
                buffering=0, prefix="ckconf-weight-", dir=self._made_folder()
            ) as file,
        ):
            file.seek(lead)
            for piece in source.split(_WRITTEN_AT_ONCE):
                write_bytes(file, piece.cpu())
            yield file

    def _made_folder(self) -> Path:
        is_new = self._folder is None
        if self._folder is None:
            self._folder = default_parent() if self.directory is None else self.directory.expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)
        if is_new:
            warn_if_in_ram(self._folder, "offload_weights")
        return self._folder

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CkconfError(
                f"offload_weights: disk could not write in {self._folder}: {error.strerror or error}. "
                "Set the offload directory, or TMPDIR, to a writable directory with room."
            ) from error


@cache
def _worker(pid: int) -> Worker:
    return Worker()


def _stage_in(storage: torch.UntypedStorage, stage: PinnedCopy, link: Link) -> None:
    address = storage.data_ptr()
    for piece in stage.pieces:
        ctypes.memmove(address_of(piece), address, piece.numel())
        address += piece.numel()
    _advise(storage, "MADV_DONTNEED")
    link.select_device()
    stage.start_in()


def _advise(storage: torch.UntypedStorage, advice: str) -> None:
    """torch's mapping, unlike Python's, keeps no file open, and has no `madvise`."""
    if hasattr(mmap, advice):
        lead = storage.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(storage.data_ptr() - lead), ctypes.c_size_t(lead + storage.nbytes())
        _libc().madvise(start, length, getattr(mmap, advice))


def _map_over(address: int, nbytes: int, file: IO[bytes]) -> None:
    """Put the file in the place of a mapping of that size. It follows a fork, so Windows never calls it."""
    from mmap import MAP_SHARED, PROT_READ, PROT_WRITE

    start, length = ctypes.c_void_p(address), ctypes.c_size_t(nbytes)
    access, flags = PROT_READ | PROT_WRITE, MAP_SHARED | _MAP_FIXED
    if _libc().mmap(start, length, access, flags, file.fileno(), ctypes.c_int64(0)) != address:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    return libc
