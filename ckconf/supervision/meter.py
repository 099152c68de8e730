"""Measures a whole run, in stretches: each step, and whatever lies between two."""

import atexit
import gc
import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from ckconf import runtime
from ckconf._torch.counters import around_resets
from ckconf._torch.profiler import before_other_profilers, make_way, wanting_way
from ckconf.devices.gauges import Gauge, check_measurable, gauge_for
from ckconf.errors import CkconfError
from ckconf.memory.away import weights_away
from ckconf.runtime.offload import OffloadedBytes, offloaded_bytes
from ckconf.runtime.offload.ledger import Kind
from ckconf.supervision.prelude import Prelude
from ckconf.supervision.training import Training

# With no limit to hold, a CPU's run is followed for this many allocations, which cost a few seconds.
_MOST_EVENTS = 300_000
_IN_USE = "a CPU is measured with torch's profiler, which the script uses itself"


@dataclass(frozen=True)
class Reading:
    """The peak of one stretch."""

    peak_bytes: int  # of every tensor on the device
    step_bytes: int | None  # of those that an estimate counts, if that was asked for
    is_step: bool


class _Counters(NamedTuple):
    """An accelerator's own."""

    peak: int
    reserved: int
    failures: int  # requests for which it ran out of memory

    @classmethod
    def of(cls, device: torch.device) -> "_Counters":
        stats = _allocator(device).memory_stats_as_nested_dict(device)  # flattening takes most of the time
        if not stats:
            return cls(0, 0, 0)
        allocated, reserved = (stats[key]["all"]["peak"] for key in ("allocated_bytes", "reserved_bytes"))
        return cls(allocated, reserved, stats.get("num_ooms", 0))


@dataclass
class _Stretch:
    outside: int | None = None
    is_step: bool = False
    counters: dict[torch.device, _Counters] = field(default_factory=dict)  # as it began, or were last reset
    peaks: dict[torch.device, int] = field(default_factory=dict)  # to which it has raised them
    gauge: Gauge | None = None  # a CPU's
    resident: int = 0
    older: Set[int] = frozenset()  # the addresses of what is resident and older than the run
    lasting: dict[int, int] = field(default_factory=dict)  # what else earlier stretches have left
    live: dict[int, int] = field(default_factory=dict)  # both, and by its end what it has left itself
    thread: int = field(default_factory=threading.get_ident)
    offloaded: OffloadedBytes = field(default_factory=OffloadedBytes)
    weights: Counter[Kind] = field(default_factory=Counter)  # that are offloaded
    stack: ExitStack = field(default_factory=ExitStack)


class RunMeter:
    """An accelerator's allocator keeps its own peak, which the script may read too, so it is never reset.

    A stretch that does not raise that peak has no reading, and needs none: it was within what went before.
    If the script resets the peak, it is read first.
    A CPU's allocator keeps nothing, so each stretch is profiled, on top of what the training holds and
    what earlier stretches have left.
    Peaks leave out the libraries' `workspace_bytes`, as estimates do.
    """

    def __init__(self, training: Training, *, is_thorough: bool, prelude: Prelude | None = None) -> None:
        self.peak_bytes: int | None = None
        self.reserved_bytes: int | None = None
        self.by_device: dict[str, int] = {}
        self.host_bytes = self.disk_bytes = self.workspace_bytes = 0
        self.earlier_peak_bytes = 0  # the counter's, from before training
        self.ran_out = False  # of memory, whether or not the script went on
        self.gap: str | None = None  # why a part of the run, or all of it, was not measured
        self.is_alone = training.is_own
        self._training = weakref.ref(training)
        self._devices: list[torch.device] = []
        self._events_left = math.inf if is_thorough else 0 if self.is_alone else _MOST_EVENTS
        self._left: dict[int, int] = {}  # by a CPU's latest stretch, by address
        self._confirmed_bytes = 0
        self._is_off = False
        self._stretch: _Stretch | None = None
        self._unread: Reading | None = None
        self._stack = ExitStack()
        self._prelude_bytes = 0
        if prelude is not None:
            prelude.read()
            self._prelude_bytes, self.ran_out = prelude.peak_bytes, prelude.ran_out

    def take_prelude(self) -> int:
        """Counts the peak before training into the run's. Gives it the first time, and then 0."""
        peak, self._prelude_bytes = max(self._prelude_bytes - self.workspace_bytes, 0), 0
        self.peak_bytes = max(self.peak_bytes or 0, peak) or None
        return peak

    def outside_bytes(self, training: Training, batch: Any) -> int:
        """What the device now holds that an estimate does not count. A CPU shows only the other models."""
        if self.is_alone:
            return 0
        if training.device.type == "cpu" or self._is_off:
            return training.bytes_of(training.others) - training.bytes_of(training.traced_others)
        return max(self._unheld(training, batch) - self.workspace_bytes, 0)

    def open(self, batch: Any, *, is_step: bool, is_compared: bool) -> None:
        """Begins a stretch, unless one is open. Only one that `is_compared` need have `step_bytes`."""
        training = self._training()
        if self._stretch is not None or self._is_off or training is None or not training.models:
            return
        try:
            self._devices = self._devices or self._find_devices(training)
            if self._devices[0].type != "cpu":
                self._stretch = self._counted(training, batch, is_compared)
            elif is_compared or self._events_left > 0:
                self._stretch = self._profiled(training, batch, is_step)
            elif not self.is_alone:
                self.gap = "on a CPU, a long run is followed to its end only for validate.budget or fits"
        except CkconfError as error:
            self.gap = str(error).rstrip(".")
        if self._stretch is not None:  # not for the whole run, since a trace's offloads are booked too
            self._stretch.is_step = is_step
            self._stretch.offloaded = self._stretch.stack.enter_context(offloaded_bytes())
            self._stretch.weights = weights_away(r for each in training.models for r in runtime.regions(each))

    def close(self) -> Reading | None:
        """Ends the stretch. Gives the highest reading since this was last called."""
        self._interrupt()
        reading, self._unread = self._unread, None
        return reading

    def stop(self) -> None:
        self._interrupt()
        self._is_off = True
        self._stack.close()

    def give_up(self, reason: str) -> None:
        self.stop()
        self.gap = reason

    def _find_devices(self, training: Training) -> list[torch.device]:
        first = training.device
        check_measurable(first)
        if first.type == "cpu":
            self._stack.enter_context(before_other_profilers(partial(self.give_up, _IN_USE)))
            return [first]
        self.earlier_peak_bytes = 0 if self.is_alone else _allocator(first).max_memory_allocated(first)
        if self.is_alone:
            return list(_devices_of(training))
        # A script may put a teacher or a second model on any of them, at any time.
        return [torch.device(first.type, index) for index in range(_allocator(first).device_count())]

    def _unheld(self, training: Training, batch: Any) -> int:
        allocated = _allocator(training.device).memory_allocated(training.device)
        return allocated - sum(training.held(batch).values()) - training.bucket_bytes

    def _counted(self, training: Training, batch: Any, is_compared: bool) -> _Stretch:
        for device in self._devices if self.is_alone else ():
            _allocator(device).reset_peak_memory_stats(device)
        counters = {device: _Counters.of(device) for device in self._devices}
        stretch = _Stretch(self._unheld(training, batch) if is_compared else None, counters=counters)
        stretch.stack.enter_context(around_resets(partial(self._read_before_reset, stretch)))
        return stretch

    @contextmanager
    def _read_before_reset(self, stretch: _Stretch) -> Iterator[None]:
        self._sample(stretch)
        yield
        stretch.counters = {device: _Counters.of(device) for device in stretch.counters}

    def _sample(self, stretch: _Stretch) -> None:
        for device, before in stretch.counters.items():
            now = _Counters.of(device)
            self.ran_out |= now.failures > before.failures
            if now.peak != before.peak:
                stretch.peaks[device] = max(stretch.peaks.get(device, 0), now.peak)
                self.reserved_bytes = max(self.reserved_bytes or 0, now.reserved)

    def _profiled(self, training: Training, batch: Any, is_step: bool) -> _Stretch | None:
        if not is_step and threading.current_thread() is not threading.main_thread():
            return None  # a profiler must end on its own thread, and this one may end first
        # gloo's threads free memory out of the profiler's sight, so nothing is carried from step to step.
        if (has_ranks := torch.distributed.is_initialized()) and not is_step:
            self._left = {}
            self.gap = None if self.is_alone else "on several CPU ranks, only the steps are measured"
            return None
        held, reference = training.held(batch), self._training
        stretch = _Stretch(self.outside_bytes(training, batch), gauge=(gauge := gauge_for(training.device)))
        held |= {address: self._left[address] for address in held.keys() & self._left.keys()}  # not a slice
        stretch.resident = sum(held.values()) + training.bucket_bytes
        stretch.older = held.keys() - self._left.keys()
        stretch.lasting = self._lasting(held.keys())
        stretch.live = stretch.lasting | held
        at_start = [stretch.live]

        def storages() -> dict[int, int]:
            if at_start:
                return at_start.pop()
            return live.held() if has_ranks and (live := reference()) else {}

        stretch.stack.enter_context(gauge.reading(storages, labels=has_ranks))
        stretch.stack.enter_context(wanting_way(self._interrupt))
        return stretch

    def _lasting(self, held: Set[int]) -> dict[int, int]:
        """The profiler misses a release between stretches or on another thread, so much is confirmed."""
        lasting = {address: size for address, size in self._left.items() if address not in held}
        if sum(lasting.values()) > self._confirmed_bytes + (self.peak_bytes or 0) // 100:
            lasting = {address: lasting[address] for address in lasting.keys() & _addresses_in_use()}
            self._confirmed_bytes = sum(lasting.values())
        return lasting

    def forgive(self, nbytes: int) -> None:
        """For memory that a CPU's stretch frees out of the profiler's sight."""
        if self._stretch is not None:
            self._stretch.resident -= nbytes

    def _interrupt(self) -> None:
        stretch = self._stretch
        if stretch is None or (stretch.gauge and stretch.thread != threading.get_ident()):
            return
        self._stretch = None
        stretch.stack.close()
        self.host_bytes = max(self.host_bytes, stretch.offloaded.host_peak + stretch.weights["cpu"])
        self.disk_bytes = max(self.disk_bytes, stretch.offloaded.peak["disk"] + stretch.weights["disk"])
        reading = self._read_gauge(stretch, stretch.gauge) if stretch.gauge else self._read_counters(stretch)
        if reading is not None:
            self.peak_bytes = max(self.peak_bytes or 0, reading.peak_bytes)
            self._unread = max(self._unread or reading, reading, key=lambda each: each.peak_bytes)

    def _read_gauge(self, stretch: _Stretch, gauge: Gauge) -> Reading:
        self._events_left -= len(gauge.levels)
        left = {address: size for address, size in stretch.live.items() if address not in stretch.older}
        self._left = left if self._events_left > 0 and not self.is_alone else {}
        peak = stretch.resident + sum(stretch.lasting.values()) + max(gauge.levels)
        self.by_device["cpu"] = max(self.by_device.get("cpu", 0), whole := peak + (stretch.outside or 0))
        return Reading(
            whole, peak - sum(size for _, size in stretch.lasting.items() & left.items()), stretch.is_step
        )

    def _read_counters(self, stretch: _Stretch) -> Reading | None:
        self._sample(stretch)
        if not (moved := stretch.peaks):
            return None
        unheld = max(stretch.outside or 0, self.workspace_bytes)
        left_out = unheld if self.is_alone else self.workspace_bytes
        for device, peak in moved.items():
            self.by_device[str(device)] = max(self.by_device.get(str(device), 0), peak - left_out)
        step_bytes = None
        if stretch.outside is not None and (training := self._training()) is not None:
            step_bytes = max(
                (moved[each] - unheld for each in _devices_of(training) & moved.keys()), default=None
            )
        return Reading(max(moved.values()) - left_out, step_bytes, stretch.is_step)


def _devices_of(training: Training) -> set[torch.device]:
    """The accelerators that the policy's models are on."""
    first = training.device
    found = {each.device for model in training.models for each in model.parameters()}
    return {first, *(each for each in found if each.type == first.type)}


def _addresses_in_use() -> set[int]:
    found = set()
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):  # not every tensor has a storage
                found.add(each.untyped_storage().data_ptr())
    return found


def _allocator(device: torch.device) -> Any:
    return torch.get_device_module(device)


# A loader's forked workers would go on profiling, and nobody would read it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=make_way)
atexit.register(make_way)
