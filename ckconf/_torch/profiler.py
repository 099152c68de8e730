"""The CPU allocator's events."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from ckconf._torch.missing import CPU_MEASUREMENTS, needed_for

OWN_LABEL = "ckconf::"

_ERRORS_ONLY = 2
_giving_way: list[Callable[[], None]] = []


class AllocatorEvent(NamedTuple):
    time: int
    address: int
    nbytes: int  # negative for a release
    label: str | None = None  # set for a `record_function` instead


@needed_for(CPU_MEASUREMENTS)
def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


@contextmanager
def wanting_way(stop: Callable[[], None]) -> Iterator[None]:
    """For a profile that may be cut short: within the block, `make_way` calls `stop`."""
    _giving_way.append(stop)
    try:
        yield
    finally:
        _giving_way.remove(stop)


def make_way() -> None:
    for stop in list(_giving_way):
        stop()


@contextmanager
@needed_for(CPU_MEASUREMENTS)
def before_other_profilers(callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` before any of torch's public profilers starts, since a thread can have only one."""
    prepare = torch.autograd.profiler._prepare_profiler

    def prepared(*args: Any, **kwargs: Any) -> None:
        callback()
        prepare(*args, **kwargs)

    with patch.object(torch.autograd.profiler, "_prepare_profiler", prepared):
        yield


@contextmanager
@needed_for(CPU_MEASUREMENTS)
def cpu_allocator_events(*, labels: bool = True) -> Iterator[list[AllocatorEvent]]:
    """Fills the list, on exit, with this thread's allocations and labels in order.

    The public profiler records every op too, which slows the step, and hides the addresses.
    The labels are torch's native ones, such as a collective's, and those that begin with `OWN_LABEL`.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it logs each start and stop
    config = torch.autograd.profiler.profile(profile_memory=True).config()
    activities = {torch.profiler.ProfilerActivity.CPU}
    kinds = torch._C._profiler.RecordScope
    scopes = {kinds.USER_SCOPE if labels else kinds.LITE_INTERPRETER}  # an empty set would mean all
    events: list[AllocatorEvent] = []
    torch.autograd._prepare_profiler(config, activities)
    torch.autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]
    try:
        with _native_warnings_off(), _other_labels_off() if labels else nullcontext():
            yield events
    finally:
        pending: list[Any] = list(torch.autograd._disable_profiler().experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag != torch._C._profiler._EventType.Allocation:
            events.append(AllocatorEvent(event.start_time_ns, 0, 0, event.name))
        elif (fields := event.extra_fields).device.type == "cpu":
            events.append(AllocatorEvent(event.start_time_ns, fields.ptr, fields.alloc_size))
    events.sort(key=lambda event: event.time)


@contextmanager
@needed_for(CPU_MEASUREMENTS)
def _other_labels_off() -> Iterator[None]:
    """A `record_function` that began in this profile and ended in a later one would write to freed memory."""
    enter = torch.profiler.record_function.__enter__

    def unrecorded(label: Any) -> Any:
        torch.autograd._enable_record_function(label.name.startswith(OWN_LABEL))
        try:
            return enter(label)
        finally:
            torch.autograd._enable_record_function(True)

    with patch.object(torch.profiler.record_function, "__enter__", unrecorded):
        yield


@contextmanager
@needed_for(CPU_MEASUREMENTS)
def _native_warnings_off() -> Iterator[None]:
    """The allocator logs a warning when a block older than the profiler is freed, as in any loop."""
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):  # a build that logs through glog
        level = ctypes.c_int()
    earlier, level.value = level.value, max(level.value, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = earlier
