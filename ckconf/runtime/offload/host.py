"""The `cpu` store: pinned host memory, reached over two side streams."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ckconf.devices import backend_of
from ckconf.devices.link import Event, Link, Stream

# torch pools pinned memory in powers of two. Pieces of one such size waste little, and any
# tensor can reuse them, whatever the next batch's shape.
_PIECE_BYTES = 16 << 20


def link_for(device: torch.device) -> Link | None:
    return backend_of(device).link


class HostCopy:
    """One transfer between `data` and pinned pieces, to follow the work queued on the device so far."""

    def __init__(self, link: Link, data: Tensor, pieces: list[Tensor] | None = None) -> None:
        self.pieces = pieces or [link.pinned(piece.numel()) for piece in data.split(_PIECE_BYTES)]
        self.done: Event | None = None
        self._link = link
        self._home = link.compute_stream()
        # Outbound, that work produces the data. Inbound, it may still use the memory's last tenant.
        self._ready = self._home.record_event()

    def start_out(self, data: Tensor) -> Event:
        return self._start(self._link.outbound, self.pieces, data.split(_PIECE_BYTES))

    def start_in(self, data: Tensor) -> Event:
        return self._start(self._link.inbound, data.split(_PIECE_BYTES), self.pieces)

    def _start(self, stream: Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Event:
        stream.wait_event(self._ready)
        for target, source in zip(targets, sources, strict=True):
            self._link.copy(stream, target, source)
        self.done = stream.record_event()
        return self.done

    def release(self) -> None:
        """Let the memory be freed: the allocator reuses it in the order of its home stream alone."""
        if self.done is not None:
            self._home.wait_event(self.done)

    def wait(self, data: Tensor) -> None:
        """Order whatever the caller queues next after the copy. The host does not wait."""
        self.release()
        stream = self._link.compute_stream()
        if stream != self._home:
            stream.wait_event(self.done)
            self._link.share(data, stream)


class HostStore:
    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, data: Tensor) -> "_HostReplica":
        return _HostReplica(self._link, data)


class _HostReplica:
    def __init__(self, link: Link, data: Tensor) -> None:
        self._link = link
        self._copy = HostCopy(link, data)
        self._written = self._copy.start_out(data)

    def read(self, data: Tensor) -> None:
        self._link.inbound.wait_event(self._written)
        self._copy = HostCopy(self._link, data, self._copy.pieces)
        self._copy.start_in(data)

    def wait(self, data: Tensor) -> None:
        self._copy.wait(data)

    def discard(self) -> None:
        self._copy.release()
