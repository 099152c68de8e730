"""A GPU's copies to pinned host memory and back."""

from typing import Any

import torch
from torch import Tensor

# torch.cuda's, or anything with the same methods.
Stream = Any
Event = Any


class Link:
    """One GPU's way to host memory and back. Each direction has a stream, as each has a copy engine."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.outbound: Stream = torch.cuda.Stream(device)
        self.inbound: Stream = torch.cuda.Stream(device)

    def compute_stream(self) -> Stream:
        return torch.cuda.current_stream(self._device)

    def pinned(self, nbytes: int) -> Tensor:
        """A buffer from torch's pool, which lends it out again only once the copies on it have run."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, stream: Stream, target: Tensor, source: Tensor) -> None:
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)

    def share(self, data: Tensor, stream: Stream) -> None:
        """Tell the allocator that a stream other than the allocating one uses `data`."""
        data.record_stream(stream)
