"""Finds the largest size of a step that fits, from as few traces as possible."""

from collections.abc import Callable, Mapping, Sequence
from math import isclose

from ckconf.devices.cuda.reservation import Reservation
from ckconf.errors import BudgetError
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room

_MOST_ROUNDS = 8  # of a trace each
_AGREEMENT = 0.002  # between the bytes foreseen and those traced
_STRIDE = 0.035  # of the size
_ON_A_CARD = 0.01  # the least tolerance: so near the limit, chance decides how the cache is cut up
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

    def traced(size: int) -> Estimate:
        if size not in estimates:
            estimates[size] = estimate_at(size)
        return estimates[size]

    def taken_at(size: int) -> int:
        found = traced(size)
        # Finding what fragmentation adds takes many replays, and matters only near the limit.
        is_far = abs(found.peak_bytes / max(room.nbytes, 1) - 1) > _FAR
        if is_far and room.holds(found) == (found.peak_bytes <= room.nbytes):
            return found.peak_bytes
        return room.taken_by(found)

    size = None
    if room.capacity == room.nbytes + room.reserve and known.reservation is not None:
        size = _by_interpolation(traced, room, start, most, max(tolerance, _ON_A_CARD))
    if size is None:
        guess = _first_guess(known, start, room.nbytes, most, tolerance)
        size = search(taken_at, room.nbytes, [*estimates, guess], most=most, tolerance=tolerance)
    if not size:
        least = estimates[1]
        raise BudgetError(
            f"Not even {smallest} fits {room}. {room.refusal(least)} It is held by {least.holders()}."
        )
    return size, estimates[size]


def _first_guess(known: Estimate, size: int, room: int, most: int, tolerance: float) -> int:
    """Where the peak or the forward would fill the room. At a small size the peak may hardly grow at all."""
    forward = max(sample.bytes for sample in known.timeline if sample.phase == "forward")
    lines = [(known.fixed_bytes, known.peak_bytes), (known.resident_bytes, forward)]
    limit = min(size * (room - base) / max(top - base, 1) for base, top in lines)
    return min(max(_rounded(limit * (1 - tolerance / 3), tolerance / 3), 1), most)


def _by_interpolation(
    traced: Callable[[int], Estimate], room: Room, start: int, most: int, tolerance: float
) -> int | None:
    """For a card, where fragmentation sets the limit and no line leads to it. None if this finds no answer.

    Each request to the allocator is linear in the size, so traces give the requests at any size. Those are
    replayed in place of further traces, and a last trace confirms them.
    """
    assert room.capacity is not None
    capacity, last = room.capacity - room.reserve, start
    line, is_guess = _line(traced, last, last)
    fits = 0  # the largest size that a trace has confirmed
    for _ in range(_MOST_ROUNDS):
        size = _largest_requested(line, capacity, last, most, tolerance)
        if not is_guess or _FAR * last > abs(size - last):  # else the replays would be of a wild guess
            size = _largest_replayed(line, capacity, size, fits, tolerance)
        if not is_guess and tolerance * fits >= 1 and fits == last and size <= fits * (1 + tolerance):
            return fits
        tried, above = max(size, 1), size + max(1, int(tolerance * size))
        if size == last and above <= most:  # tracing the same size again would confirm nothing
            if not room.holds(traced(above)) and room.holds(traced(size)):
                return size
            tried = above
        foreseen, found, holds = line(tried), _requests(traced(tried)), room.holds(traced(tried))
        agrees = isclose(foreseen.requested_bytes, found.requested_bytes, rel_tol=_AGREEMENT)
        if is_guess:  # the weights alone may set the peak, which then says nothing of the other requests
            agrees &= isclose(foreseen.total_bytes, found.total_bytes, rel_tol=_AGREEMENT)
        (line, is_guess), last = _line(traced, tried, last), tried
        fits = max(fits, tried * holds)
        if holds and (tried == most or (tried == size and agrees and not line(above).seems_to_fit(capacity))):
            return tried
        if not holds and tried == 1:
            return 0
        if not holds and agrees:  # the line is right, and a few bytes cut the cache up otherwise
            most = tried - _grain(tried, tolerance)
            if tolerance * fits >= 1 and most <= fits * (1 + tolerance):
                return fits
    return None


def _requests(estimate: Estimate) -> Reservation:
    assert estimate.reservation is not None
    return estimate.reservation


def _line(
    traced: Callable[[int], Estimate], first: int, second: int
) -> tuple[Callable[[int], Reservation], bool]:
    """The requests at any size, and whether they are a guess in proportion to the first size's alone."""
    one, other = _requests(traced(first)), _requests(traced(second))
    if first == second or one.towards(other, 0, 1) is None:
        return lambda size: one if size == first else one.scaled(size / first), True
    return lambda size: one.towards(other, (size - first) / (second - first), size / first) or one, False


def _largest_requested(
    line: Callable[[int], Reservation], capacity: int, near: int, most: int, tolerance: float
) -> int:
    """The size at which the requests alone, with no allocator between, fill the capacity."""
    size = search(lambda size: line(size).requested_bytes, capacity, [near], most=most)
    return size if size == most else _rounded(size, tolerance / 3)


def _largest_replayed(
    line: Callable[[int], Reservation], capacity: int, size: int, fits: int, tolerance: float
) -> int:
    """Steps down from `size` as far as `fits`, since a size may fit and a smaller one not."""
    exceeds = size + 1
    while size > fits and not line(size).seems_to_fit(capacity):
        size, exceeds = max(min(_rounded(size * (1 - _STRIDE), tolerance / 3), size - 1), fits), size
    while exceeds - size > max(1, tolerance * size):
        middle = max(_rounded((size + exceeds) / 2, tolerance / 3), size + 1)
        size, exceeds = (middle, exceeds) if line(middle).seems_to_fit(capacity) else (size, middle)
    return size


def search(
    taken_at: Callable[[int], int], room: int, trials: Sequence[int], *, most: int, tolerance: float = 0.0
) -> int:
    """The largest size up to `most` that takes at most `room`, or one within `tolerance` of that. 0 if none.

    It begins with `trials`. The bytes are nearly linear in the size, so each further one is where the line
    through the last two meets the room.
    """
    fits, exceeds = 0, most + 1
    taken: dict[int, int] = {}
    size, *waiting = trials
    earlier = 0, 0
    while exceeds - fits > max(1, tolerance * fits):
        now = taken[size] = taken_at(size)
        fits, exceeds = (size, exceeds) if now <= room else (fits, size)
        if _is_at_limit(taken, fits, room, max(0.5, tolerance * fits)):
            break
        slope = (now - earlier[1]) / (size - earlier[0])
        earlier = size, now
        limit = size + (room - now) / slope if slope > 0 else -1
        if waiting := [each for each in waiting if fits < each < exceeds]:
            size = waiting.pop(0)
            continue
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
    grain = _grain(size, share)
    return int(size) // grain * grain


def _grain(size: float, share: float) -> int:
    return 1 << max(int(size * share).bit_length() - 1, 0)
