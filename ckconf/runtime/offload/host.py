"""The `cpu` store: pinned host memory, reached over two side streams."""

import torch
from torch import Tensor

from ckconf._torch.tensors import is_fake
from ckconf.devices import backend_of
from ckconf.devices.link import Event, Link, Stream

# Pieces of one size can serve any tensor, whatever the next batch's shape.
_PIECE_BYTES = 16 << 20
# Of a tensor's bytes, how many more may be pinned so that it goes in fewer copies: a share, or a page.
_SLACK_SHARE, _SLACK_BYTES = 1 / 16, 4096


def link_for(device: torch.device) -> Link | None:
    return backend_of(device).link


def current_stream(tensor: Tensor) -> Stream | None:
    """The stream on which ops read `tensor` now. None on a CPU, and for a tensor without data."""
    link = None if is_fake(tensor) else link_for(tensor.device)
    return None if link is None else link.compute_stream()


def piece_sizes(nbytes: int) -> list[int]:
    """Sizes that add up to `nbytes`. torch's pool rounds each up to a power of two, so most are one."""
    slack = max(_SLACK_SHARE * nbytes, _SLACK_BYTES)
    sizes, rest = [], nbytes
    while rest > _PIECE_BYTES or (1 << (rest - 1).bit_length()) - rest > slack:
        sizes.append(min(_PIECE_BYTES, 1 << (rest.bit_length() - 1)))
        rest -= sizes[-1]
    return [*sizes, rest]


class PinnedCopy:
    """One transfer between `data` and pinned pieces, to follow the work queued on its home stream so far.

    That is the stream on which `data` is known to be ready: by default, the current one.
    """

    def __init__(
        self, link: Link, data: Tensor, pieces: list[Tensor] | None = None, home: Stream | None = None
    ) -> None:
        self.pieces = pieces or [link.pinned(size) for size in piece_sizes(data.numel())]
        self.done: Event | None = None
        self._data: Tensor | None = data
        self._link = link
        self._stream: Stream | None = None
        self._home = link.compute_stream() if home is None else home
        # Outbound, that work produces the data. Inbound, it may still use the memory's last tenant.
        self._ready = self._home.record_event()

    def start_out(self) -> Event:
        assert self._data is not None
        # Only the home stream will wait for the copy, and another may have allocated the memory.
        # If none did, this changes nothing.
        self._link.share(self._data, self._home)
        return self._start(self._link.outbound, self.pieces, self._parts())

    def start_in(self) -> Event:
        return self._start(self._link.inbound, self._parts(), self.pieces)

    def _parts(self) -> list[Tensor]:
        assert self._data is not None
        return list(self._data.split_with_sizes([piece.numel() for piece in self.pieces]))

    def _start(self, stream: Stream, targets: list[Tensor], sources: list[Tensor]) -> Event:
        self._stream = stream
        stream.wait_event(self._ready)
        self._link.copy(stream, targets, sources)
        self.done = stream.record_event()
        return self.done

    def release(self) -> None:
        """Let the memory be freed: the allocator reuses it in the order of its home stream alone."""
        if self._data is not None and self._stream is not None:
            # With no event, the transfer was interrupted as it began.
            self._home.wait_event(self._stream.record_event() if self.done is None else self.done)
        self._data = None

    def wait(self, data: Tensor) -> None:
        """Order whatever the caller queues next after the copy. The host does not wait."""
        self.release()
        stream = self._link.compute_stream()
        if stream != self._home and self.done is not None:
            stream.wait_event(self.done)
            self._link.share(data, stream)


class HostStore:
    def __init__(self, link: Link) -> None:
        self._link = link

    def new_replica(self, device: torch.device) -> "_HostReplica":
        return _HostReplica(self._link)


class _HostReplica:
    _copy: PinnedCopy | None = None

    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, data: Tensor, stream: Stream | None) -> None:
        self._copy = PinnedCopy(self._link, data, home=stream)
        self._written = self._copy.start_out()

    def read(self, data: Tensor) -> None:
        assert self._copy is not None
        self._copy.release()
        self._link.inbound.wait_event(self._written)
        self._copy = PinnedCopy(self._link, data, self._copy.pieces)
        self._copy.start_in()

    def wait(self, data: Tensor) -> None:
        assert self._copy is not None
        self._copy.wait(data)

    def discard(self) -> None:
        if self._copy is not None:
            self._copy.release()
