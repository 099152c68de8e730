"""Finds the largest size of a step that fits, from as few traces as possible."""

from collections.abc import Callable, Mapping

from ckconf.errors import BudgetError
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room

_INDEPENDENT_OF_SIZE = ("parameters", "buffers", "optimizer state", "gradients", "communication")
_FAR = 0.3  # of the room


def largest_fitting(
    estimate_at: Callable[[int], Estimate],
    room: Room,
    start: int,
    known: Estimate | None,
    *,
    most: int,
    tolerance: float = 0.0,
    smallest: str,
) -> tuple[int, Estimate]:
    """The size and its estimate. `known` is the estimate at `start`; `smallest` names size 1 in the error."""
    if known is None or start > most:
        known = estimate_at(start := min(start, most))
    estimates = {start: known}

    def taken_at(size: int) -> int:
        if size not in estimates:
            estimates[size] = estimate_at(size)
        found = estimates[size]
        # Finding what fragmentation adds takes many replays, and matters only near the limit.
        is_far = abs(found.peak_bytes / max(room.nbytes, 1) - 1) > _FAR
        if is_far and room.holds(found) == (found.peak_bytes <= room.nbytes):
            return found.peak_bytes
        return room.taken_by(found)

    fixed = sum(known.by_kind.get(kind, 0) for kind in _INDEPENDENT_OF_SIZE)
    fixed += taken_at(start) - known.peak_bytes
    size = search(taken_at, room.nbytes, start, most=most, fixed=fixed, tolerance=tolerance)
    if not size:
        least = estimates[1]
        raise BudgetError(
            f"Not even {smallest} fits {room}. {room.refusal(least)} It is held by {least.holders()}."
        )
    return size, estimates[size]


def search(
    taken_at: Callable[[int], int], room: int, size: int, *, most: int, fixed: int, tolerance: float = 0.0
) -> int:
    """The largest size up to `most` that takes at most `room`, or one within `tolerance` of that. 0 if none.

    The bytes are nearly linear in the size, so each trial is where the line through the last two meets the
    room. The first line starts from `fixed` bytes at size 0.
    """
    fits, exceeds = 0, most + 1
    taken: dict[int, int] = {}
    earlier = 0, fixed
    while exceeds - fits > max(1, tolerance * fits):
        now = taken[size] = taken_at(size)
        fits, exceeds = (size, exceeds) if now <= room else (fits, size)
        if _is_at_limit(taken, fits, room, max(0.5, tolerance * fits)):
            break
        slope = (now - earlier[1]) / (size - earlier[0])
        earlier = size, now
        limit = size + (room - now) / slope if slope > 0 else -1
        if fits <= limit and (limit <= exceeds or exceeds > most):
            size = _rounded(limit * (1 - tolerance / 3), tolerance / 3)
        elif exceeds > most:
            size *= 4
        else:
            size = int((fits * exceeds) ** 0.5) if exceeds > 4 * fits else (fits + exceeds) // 2
        size = min(max(size, fits + max(1, int(tolerance * fits))), exceeds - 1)
    return fits


def _is_at_limit(taken: Mapping[int, int], fits: int, room: int, slack: float) -> bool:
    """A peak is the highest of several lines, so it goes on rising at least as fast as it has so far."""
    below = max((size for size in taken if size < fits), default=None)
    if below is None:
        return False
    slopes = ((taken[size] - taken[fits]) / (size - fits) for size in taken if size >= below and size != fits)
    return taken[fits] + min(slopes) * slack > room


def _rounded(size: float, share: float) -> int:
    """Down by at most that share, to a multiple of a power of two, as some kernels pad other sizes."""
    grain = 1 << max(int(size * share).bit_length() - 1, 0)
    return int(size) // grain * grain
