"""Reading a device's allocator while a step runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from ckconf._torch.profiler import (
    OWN_LABEL,
    AllocatorEvent,
    cpu_allocator_events,
    make_way,
    profiler_is_running,
)
from ckconf.errors import CkconfError

_EXACT_BYTES = 1 << 20

Storages = Callable[[], dict[int, int]]


class Gauge:
    """One device's allocated bytes, relative to the start. They are complete once `reading` has ended."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.levels = [0]
        self.marks: list[tuple[int, str]] = []  # each with the index of the level before it
        self.reserved_bytes: int | None = None

    @contextmanager
    def reading(self, held: Storages, *, labels: bool = True) -> Iterator[None]:
        """`held` gives the sizes, by address, of the storages that outlive a step.

        A CPU's gauge keeps its first answer up to date, so that afterwards that has what is still allocated.
        Without `labels` it sees neither marks nor collectives.
        """
        allocator = torch.get_device_module(self.device)
        self._start = allocator.memory_allocated(self.device)
        allocator.reset_peak_memory_stats(self.device)
        yield
        self._sample()

    def mark(self, name: str) -> None:
        self._sample()
        self.marks.append((len(self.levels) - 1, name))

    def _sample(self) -> None:
        """An accelerator's allocator keeps only its high-water mark, so each stretch has two samples."""
        allocator = torch.get_device_module(self.device)
        for level in allocator.max_memory_allocated(self.device), allocator.memory_allocated(self.device):
            self.levels.append(level - self._start)
        self.reserved_bytes = max(self.reserved_bytes or 0, allocator.max_memory_reserved(self.device))
        allocator.reset_peak_memory_stats(self.device)


class _CpuGauge(Gauge):
    """The CPU's allocator keeps no statistics, but reports each request to the profiler."""

    @contextmanager
    def reading(self, held: Storages, *, labels: bool = True) -> Iterator[None]:
        make_way()
        if profiler_is_running():
            raise CkconfError(
                "Memory on the CPU is measured with torch's profiler, which is already running."
            )
        live = held()
        with cpu_allocator_events(labels=labels) as events:
            yield
        fleeting = _freed_by_gloo(events, held())
        for event in events:
            if event.label is not None and event.label.startswith(OWN_LABEL):
                self.marks.append((len(self.levels) - 1, event.label.removeprefix(OWN_LABEL)))
            elif event in fleeting:
                self.levels += [self.levels[-1] + event.nbytes, self.levels[-1]]
            elif event.label is None:
                # An address that is handed out again was freed, if by a thread that the profiler cannot see.
                level = self.levels[-1] - live.pop(event.address, 0)
                if event.nbytes > 0:
                    live[event.address] = event.nbytes
                self.levels.append(level + max(event.nbytes, 0))

    def mark(self, name: str) -> None:
        with torch.profiler.record_function(OWN_LABEL + name):
            pass


def _freed_by_gloo(events: list[AllocatorEvent], held_at_end: dict[int, int]) -> set[AllocatorEvent]:
    """The copies made for a collective that gloo's own thread then freed, out of the profiler's sight."""
    freed = set()
    suspects: dict[int, AllocatorEvent] = {}
    latest = None
    for event in events:
        if event.label is None:
            if (suspect := suspects.pop(event.address, None)) and event.nbytes > 0:
                freed.add(suspect)
            latest = event
        elif event.label.startswith("gloo:") and latest and latest.nbytes > 0:
            suspects[latest.address] = latest
    return freed | {event for address, event in suspects.items() if address not in held_at_end}


def check_measurable(device: torch.device) -> None:
    if device.type == "meta":
        raise CkconfError("Memory cannot be measured on the meta device: ckconf.estimate needs no data.")
    if device.type != "cpu" and not hasattr(torch.get_device_module(device), "max_memory_allocated"):
        raise CkconfError(
            f"Memory cannot be measured on the {device.type} device: torch keeps no peak there."
        )


def gauge_for(device: torch.device) -> Gauge:
    check_measurable(device)
    return _CpuGauge(device) if device.type == "cpu" else Gauge(device)


def empty_cache(device: torch.device) -> None:
    """Hands back what earlier work left cached, which would count as reserved."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextmanager
def peak_counters_kept(device: torch.device) -> Iterator[None]:
    """Afterwards the accelerators' peaks of allocated and reserved bytes read as they did before."""
    allocator = torch.get_device_module(device)
    if not hasattr(allocator, "max_memory_allocated"):
        yield
        return
    peaks = {
        torch.device(device.type, n): (allocator.max_memory_allocated(n), allocator.max_memory_reserved(n))
        for n in range(allocator.device_count())
    }
    try:
        yield
    finally:
        for each, (allocated, reserved) in peaks.items():
            if allocator.max_memory_reserved(each):  # else it is unused, and may have no context
                _set_peaks(each, allocated, reserved)


def _set_peaks(device: torch.device, allocated: int, reserved: int) -> None:
    """torch can only reset its peaks, so they are raised again by asking for memory that is never touched."""
    allocator = torch.get_device_module(device)
    allocator.empty_cache()
    take = partial(torch.UntypedStorage, device=device)
    with suppress(torch.OutOfMemoryError):  # another process has taken it since
        # The reset leaves the reserved peak at what is then cached, and the allocated one at what is held.
        take(max(reserved - allocator.memory_reserved(device), 0))
    allocator.reset_peak_memory_stats(device)
    held = []
    with suppress(torch.OutOfMemoryError):
        while (missing := allocated - allocator.memory_allocated(device)) > 0:
            # Halves fit in the gaps of the cache. Only a small request is given no more than it asks for.
            held.append(take(missing if missing <= _EXACT_BYTES else max(missing // 2, _EXACT_BYTES)))
    del held
    allocator.empty_cache()
