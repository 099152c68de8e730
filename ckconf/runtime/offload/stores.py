"""What the scheduler asks of a store, and the store for tensors that have no bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor

from ckconf.devices.cuda.queue import Copy, Task, Wait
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
    """The store, and each replica, of fake tensors. What the estimator knows of their values comes back.

    The estimator is also told of each copy that a store of this `kind` would make, and of each wait.
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._give_values: Callable[[Tensor], None] | None = None
        self._tasks: list[Task] = []
        self._written: Copy | None = None
        self._under_way: Copy | None = None

    def new_replica(self, device: torch.device) -> Replica:
        return Nowhere(self._kind)

    def remember(self, data: Tensor) -> None:
        if hasattr(data, "remembered"):
            self._give_values = data.remembered()

    def recall(self, data: Tensor) -> None:
        if self._give_values is not None:
            self._give_values(data)

    def write(self, data: Tensor, stream: Stream | None) -> None:
        self.remember(data)
        self._written = self._start(data, is_inbound=False)

    def read(self, data: Tensor) -> None:
        self.recall(data)
        self._start(data, is_inbound=True)

    def wait(self, data: Tensor) -> None:
        self.discard()

    def discard(self) -> None:
        if self._under_way is not None:
            self._tasks.append(Wait(self._under_way))
        self._under_way = None

    def _start(self, data: Tensor, *, is_inbound: bool) -> Copy:
        self.discard()
        self._tasks = tasks_of(data)
        self._under_way = Copy(data.nbytes, self._kind, is_inbound, self._written)
        self._tasks.append(self._under_way)
        return self._under_way


def tasks_of(fake: Tensor) -> list[Task]:
    """What an estimate will time. Nobody reads the list of any other fake tensor."""
    return fake.tasks() if hasattr(fake, "tasks") else []


fakes_are_cuda: ContextVar[bool] = ContextVar("fakes_are_cuda", default=False)


@contextmanager
def standing_in_for_cuda() -> Iterator[None]:
    """Treat fake CPU tensors as CUDA ones, so that `offload: cpu` moves them."""
    token = fakes_are_cuda.set(True)
    try:
        yield
    finally:
        fakes_are_cuda.reset(token)
