"""What a step asks of a card, in order, and how long that takes.

The host queues kernels, and runs ahead of the card as far as the driver lets it. Each way to each store is an
engine of its own, so a copy costs time only when a kernel, or the host, has to wait for it.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ckconf.devices.cuda.speed import HOST_MEMORY_BYTES, VIEW, Speed, Work

_QUEUED = 1024  # kernels, before a launch blocks


class Launch(NamedTuple):
    """One op."""

    kernels: tuple[Work, ...]  # none for a view
    python_seconds: float = 0.0  # ckconf's own
    times: int = 1  # the ops of a real step that it stands for, as one tile's does for all


@dataclass(frozen=True, eq=False, slots=True)
class Copy:
    """It starts after the kernels that are queued, and after the copy that it `follows`."""

    nbytes: int
    store: str
    is_inbound: bool
    follows: "Copy | None" = None


class Wait(NamedTuple):
    """The kernels that are queued next come after the copy."""

    copy: Copy


class HostPass(NamedTuple):
    """The host itself goes over that many bytes, once all that is queued is done."""

    nbytes: int


Task = Launch | Copy | Wait | HostPass


class Duration(NamedTuple):
    seconds: float
    waiting: float  # what it would save if copies took no time


def duration_of(tasks: Sequence[Task], speed: Speed) -> Duration:
    seconds = _played(tasks, speed, with_copies=True)
    copies = any(type(each) is Copy for each in tasks)
    return Duration(seconds, seconds - _played(tasks, speed, with_copies=False) if copies else 0.0)


def _played(tasks: Sequence[Task], speed: Speed, *, with_copies: bool) -> float:
    seconds_of = cache(lambda kernels: sum(map(speed.seconds, kernels)))
    host = card = 0.0
    queued: deque[float] = deque(maxlen=_QUEUED)  # when each ends
    engines: defaultdict[tuple[str, bool], float] = defaultdict(float)
    ends: dict[Copy | None, float] = {}
    for task in tasks:
        if isinstance(task, Launch):
            kernels, python_seconds, times = task
            host += times * ((len(kernels) or VIEW) * speed.launch_seconds + python_seconds)
            if (
                times != 1
            ):  # the tiles really take turns, so the card does not wait for all launches of one op
                card += times * seconds_of(kernels)
            elif kernels:
                host = max(host, queued[0]) if len(queued) == _QUEUED else host
                queued.append(card := max(card, host) + seconds_of(kernels))
        elif isinstance(task, HostPass):
            host = max(host, card, *engines.values()) + task.nbytes / HOST_MEMORY_BYTES
        elif isinstance(task, Wait):
            card = max(card, ends.get(task.copy, 0.0))
        elif with_copies:
            engine = task.store, task.is_inbound
            start = max(host, card, engines[engine], ends.get(task.follows, 0.0))
            ends[task] = engines[engine] = start + task.nbytes / speed.link_bytes[task.store]
    return max(host, card)
