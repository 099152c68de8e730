"""A GPU's copies to pinned host memory and back."""

from collections.abc import Sequence
from functools import cached_property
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

    @cached_property
    def outbound(self) -> Stream:
        return torch.cuda.Stream(self._device)

    @cached_property
    def inbound(self) -> Stream:
        return torch.cuda.Stream(self._device)

    def select_device(self) -> None:
        """For a thread of ckconf's own. It starts on GPU 0, and any CUDA call would make a context there."""
        torch.cuda.set_device(self._device)

    def compute_stream(self) -> Stream:
        return torch.cuda.current_stream(self._device)

    def pinned(self, nbytes: int) -> Tensor:
        """A buffer from torch's pool, which lends it out again only once the copies on it have run."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, stream: Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        # Leaving `torch.cuda.stream` would give the current device a context, though it may be unused.
        with torch.cuda.device(self._device):
            compute = self.compute_stream()
            try:
                torch.cuda.set_stream(stream)
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
            finally:
                torch.cuda.set_stream(compute)

    def share(self, data: Tensor, stream: Stream) -> None:
        """Tell the allocator that a stream other than the allocating one uses `data`."""
        data.record_stream(stream)
