"""What a run reserves on its GPUs, and whether it fits them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

from ckconf.devices.cuda.allocator_settings import AllocatorSettings
from ckconf.devices.cuda.history import History, Replay

# One request more or less changes how the cache is cut up from then on, and a real run has a few that the
# trace lacks. So a run is said to fit only if it also does with a little less room.
_SHARES_TRIED = (0.98, 0.99, 1.0)
# cuDNN's convolutions ask for more where there is room, and choose a leaner algorithm where there is not.
CUDNN_WORKSPACE_BYTES = 32 * 2**20
_PRECISION = 0.005  # of `least_capacity`


class Reservation:
    """`headroom` is kept free for workspace that no trace shows, or that comes at no fixed place."""

    def __init__(self, histories: Sequence[History], settings: AllocatorSettings, headroom: int = 0) -> None:
        self._histories, self.settings, self._headroom = histories, settings, headroom

    @property
    def _unhindered(self) -> list[Replay]:
        return [history.replay(self.settings) for history in self._histories]

    @property
    def reserved_bytes(self) -> int:
        """The highest of the devices' peaks, with room to spare."""
        return max(each.reserved_bytes for each in self._unhindered)

    @property
    def allocated_bytes(self) -> int:
        """Likewise, as `max_memory_allocated` counts: with cuBLAS's workspaces, and whole blocks."""
        return max(each.allocated_bytes for each in self._unhindered)

    def is_full(self, capacity: int) -> bool:
        """Whether it would not fit even if the cache wasted nothing."""
        return self.allocated_bytes > _SHARES_TRIED[0] * (capacity - self._headroom)

    def fits(self, capacity: int) -> bool:
        rooms = [int(share * (capacity - self._headroom)) for share in _SHARES_TRIED]
        # More room can do harm, as the cache is then freed later. And cuDNN may not want its part.
        rooms += [capacity] if self._headroom else []
        return self.requested_bytes <= rooms[0] and all(
            history.replay(self.settings, room).completed for history in self._histories for room in rooms
        )

    def seems_to_fit(self, capacity: int) -> bool:
        """A quicker `fits` for a guess, which may be off by a few small segments."""
        histories = [each.without_brief_requests() for each in self._histories]
        return Reservation(histories, self.settings, self._headroom).fits(capacity)

    def least_capacity(self, tried: int) -> int:
        """A capacity that fits, just above one that doesn't. It is at most `tried` exactly if that fits."""
        low = self.allocated_bytes - 1
        high = int(self.reserved_bytes / _SHARES_TRIED[0]) + self._headroom + 2
        low, high = (low, min(high, tried)) if self.fits(tried) else (max(low, tried), high)
        while high - low > _PRECISION * high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.fits(middle) else (middle, high)
        return high

    def scaled(self, factor: float) -> "Reservation":
        """A guess for a step that is `factor` times as large."""
        return Reservation([each.scaled(factor) for each in self._histories], self.settings, self._headroom)

    def towards(self, other: "Reservation", share: float, factor: float) -> "Reservation | None":
        """For a step `factor` times as large, `share` of the way to the other. None if their ops differ."""
        pairs = zip(self._histories, other._histories, strict=True)
        histories = [found for mine, theirs in pairs if (found := mine.towards(theirs, share, factor))]
        is_whole = len(histories) == len(self._histories)
        return Reservation(histories, self.settings, self._headroom) if is_whole else None

    @cached_property
    def requested_bytes(self) -> int:
        """A lower bound of `allocated_bytes`, which takes no replay."""
        return max(history.most_requested() for history in self._histories)

    @property
    def total_bytes(self) -> int:
        """The sum of all the tensors that the first steps make."""
        return sum(history.total_requested() for history in self._histories)

    def with_expandable_segments(self) -> "Reservation":
        settings = replace(self.settings, expandable=True, max_split_size=inf)
        return Reservation(self._histories, settings, self._headroom)
