"""What the scheduler asks of a store, and the store for tensors that have no bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor


class Replica(Protocol):
    """A copy of some bytes in a store, with at most one transfer under way.

    `data` is a flat uint8 tensor. The caller keeps it alive until `wait` or `discard` has returned,
    so that device memory is never allocated or freed in the background.
    """

    def read(self, data: Tensor) -> None:
        """Start to copy the bytes back."""

    def wait(self, data: Tensor) -> None:
        """Make it safe to use or free `data`. Raises `CkconfError` if the last transfer failed."""

    def discard(self) -> None:
        """Give up the copy, and make it safe to free what the last transfer used. Never raises."""


class Store(Protocol):
    def write(self, data: Tensor) -> Replica:
        """Start to copy the bytes out."""


class Nowhere:
    """The store, and every replica, of fake tensors."""

    def write(self, data: Tensor) -> Replica:
        return self

    def read(self, data: Tensor) -> None:
        pass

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
