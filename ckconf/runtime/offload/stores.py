"""What the scheduler asks of a store, and the store for tensors that have no bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from ckconf.devices.link import Stream


class Replica(Protocol):
    """A copy of some bytes in a store, with at most one transfer under way.

    `data` is a flat uint8 tensor. The replica holds it until `wait` or `discard`, so device memory is
    never freed under a transfer, or in the background.
    """

    def write(self, data: Tensor, stream: Stream | None) -> None:
        """Start to copy the bytes out, after the work that is queued on `stream`."""

    def read(self, data: Tensor) -> None:
        """Start to copy the bytes back."""

    def wait(self, data: Tensor) -> None:
        """Make it safe to use or free `data`. Raises `CkconfError` if the last transfer failed."""

    def discard(self) -> None:
        """Give up the copy, and what the last transfer used. It may be called twice, and never fails."""


class Store(Protocol):
    def new_replica(self, device: torch.device) -> Replica: ...


class Nowhere:
    """The store, and each replica, of fake tensors. What the estimator knows of their values comes back."""

    _give_values: Callable[[Tensor], None] | None = None

    def new_replica(self, device: torch.device) -> Replica:
        return Nowhere()

    def write(self, data: Tensor, stream: Stream | None) -> None:
        if hasattr(data, "remembered"):
            self._give_values = data.remembered()

    def read(self, data: Tensor) -> None:
        if self._give_values is not None:
            self._give_values(data)

    def wait(self, data: Tensor) -> None:
        pass

    def discard(self) -> None:
        pass


fakes_are_cuda: ContextVar[bool] = ContextVar("fakes_are_cuda", default=False)


@contextmanager
def standing_in_for_cuda() -> Iterator[None]:
    """Treat fake CPU tensors as CUDA ones, so that `offload: cpu` moves them."""
    token = fakes_are_cuda.set(True)
    try:
        yield
    finally:
        fakes_are_cuda.reset(token)
