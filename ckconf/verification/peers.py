"""The ranks that a step communicates with. Each must run as many steps as the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from ckconf._torch.sharding import collectives_by_group

T = TypeVar("T")


class Peers:
    """False while no step has communicated, so that one rank may verify a model of its own."""

    def __init__(self) -> None:
        self._groups: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._groups)

    @contextmanager
    def found(self) -> Iterator[None]:
        """They are the members of the groups that the block uses."""
        before = _counts()
        yield
        self._groups = [group for group, count in _counts().items() if count != before.get(group, 0)]

    def gather(self, value: T) -> dict[int, T]:
        """Each one's value by its rank, with this rank's. A mesh is covered one dimension after the other."""
        known = {dist.get_rank() if self else 0: value}
        for group in self._groups:
            parts: list[Any] = [None] * group.size()
            dist.all_gather_object(parts, known, group)
            known = {rank: each for part in parts for rank, each in part.items()}
        return known

    def any(self, holds: object) -> bool:
        return any(self.gather(bool(holds)).values())


def _counts() -> dict[Any, int]:
    return collectives_by_group() if dist.is_available() and dist.is_initialized() else {}
