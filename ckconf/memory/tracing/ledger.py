"""The record of a trace: when each storage came and went, and what it was for."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Kind = Literal[
    "parameters",
    "buffers",
    "batch",
    "optimizer state",
    "gradients",
    "activations",
    "recomputed activations",
    "temporaries",
    "workspace",
    "communication",
]

NEVER = 2**62


@dataclass(slots=True, eq=False)
class Allocation:
    """Bytes on the device from the op numbered `born` up to, but not during, the op numbered `died`."""

    nbytes: int
    kind: Kind
    module: str  # where it was made, or whose it is
    born: int
    died: int = NEVER


class Ledger:
    def __init__(self, granule: int = 1) -> None:
        self.granule = granule  # the allocator rounds each request up to a multiple of this
        self.clock = 0  # the number of the running op, or of the next one
        self.allocations: list[Allocation] = []

    def allocate(self, nbytes: int, kind: Kind, module: str) -> Allocation:
        allocation = Allocation(-(-nbytes // self.granule) * self.granule, kind, module, self.clock)
        self.allocations.append(allocation)
        return allocation

    def release(self, allocation: Allocation) -> None:
        allocation.died = min(allocation.died, self.clock)

    def flash(self, nbytes: int, kind: Kind, module: str) -> None:
        """Bytes that are held for one tick of the clock."""
        allocation = self.allocate(nbytes, kind, module)
        self.clock += 1
        self.release(allocation)

    def live_at(self, tick: int) -> list[Allocation]:
        return [each for each in self.allocations if each.born <= tick < each.died]

    def levels(self, start: int, stop: int) -> np.ndarray:
        """The bytes held during each op from `start` to `stop`."""
        table = np.array([(a.born, a.died, a.nbytes) for a in self.allocations], np.int64).reshape(-1, 3)
        born, died = (table[:, column].clip(start, stop) - start for column in (0, 1))
        changes = np.zeros(stop - start + 1, np.int64)
        np.add.at(changes, born, table[:, 2])
        np.subtract.at(changes, died, table[:, 2])
        return changes.cumsum()[:-1]
