"""This process's place among those that torchrun started, and how they agree.

torch is imported late, so that `--help` and a mistyped setting are answered at once.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ckconf.errors import CkconfError, CkconfWarning

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    launched: bool = False  # by torchrun, if only as one process

    @classmethod
    def from_environment(cls) -> "Ranks":
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return cls(rank, world_size, int(os.environ.get("LOCAL_RANK", "0")), launched=True)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @contextmanager
    def joined(self) -> Iterator[None]:
        """The process group, for as many runs as a sweep has: a group cannot safely be formed twice."""
        if not self.launched:
            yield
            return
        import torch.distributed as dist

        from ckconf.devices.local import join_process_group

        join_process_group(self.local_rank)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if not self.launched:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one rank refuses within this block, all do, so that none is left waiting for it.

        The block must hold no collective of its own.
        """
        failure = None
        try:
            yield
        except (CkconfError, CkconfWarning) as error:
            failure = error
        failures = self.gather(None if failure is None else (type(failure), str(failure)))
        for rank, reported in enumerate(failures):
            if reported is not None:
                kind, message = reported
                shared = failures.count(reported) == len(failures)
                raise SharedFailure(kind(message if shared else f"rank {rank}: {message}")) from failure


class SharedFailure(Exception):
    """Every rank has met `error`, so one of them is enough to report it."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error
