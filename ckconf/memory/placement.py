"""Where a step is to run, as one value."""

from dataclasses import dataclass, replace
from typing import Any

from ckconf.memory.tracing.parallel import Parallel


@dataclass(frozen=True, kw_only=True)
class Placement:
    """The device and the ranks. Each field means what `estimate`'s keyword of that name does."""

    target: str | None = None
    world_size: int = 1
    parallel: Parallel = None
    capacity: int | str | None = None
    allocator: str | None = None

    @classmethod
    def replicated(cls, ranks: int) -> "Placement":
        """Under DDP, if there are several ranks."""
        return cls(world_size=ranks, parallel="ddp" if ranks > 1 else None)

    def on(self, card: str) -> "Placement":
        """The same ranks on that card, with its own capacity."""
        return replace(self, target=card, capacity=None)

    @property
    def keywords(self) -> dict[str, Any]:
        """For `estimate`, `plan` and the searches."""
        return dict(vars(self))
