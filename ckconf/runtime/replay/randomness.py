"""Every source of random numbers that a region can draw from, behind one pair of methods."""

import ctypes
import random
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from ckconf.devices import RandomState, backend_of, devices_in_use, generator_state
from ckconf.runtime.region import Region
from ckconf.runtime.undo import Undo

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_CPU = backend_of(torch.device("cpu")).random_state()


def torch_streams(devices: Iterable[torch.device]) -> list[RandomState]:
    """The default generators of the CPU, of the current accelerator, and of `devices`."""
    accelerators = {device for device in (*devices, *devices_in_use()) if device.type not in ("cpu", "meta")}
    return [_CPU, *(backend_of(device).random_state() for device in accelerators)]


def stream_of(source: object) -> RandomState | None:
    """The stream of a generator that a module or an argument owns."""
    if isinstance(source, torch.Generator):
        return generator_state(source)
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return RandomState(source.getstate, source.setstate)
    if isinstance(source, np.random.RandomState):
        return RandomState(partial(source.get_state, legacy=False), source.set_state)
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return RandomState(lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _raw_fields(instance: object) -> bytes:
    header = object.__basicsize__
    return ctypes.string_at(id(instance) + header, type(instance).__basicsize__ - header)


class _LazyState:
    """A global generator's state. Exporting it takes as long as a small layer, so that waits for a draw."""

    def __init__(self, stream: RandomState, stamp: Callable[[], Any]) -> None:
        self.stream = stream
        self.stamp = stamp  # which changes with every draw
        self._latest: tuple[Any, Any] = None, None

    def get(self) -> tuple[Any, Any]:
        stamp, latest = self.stamp(), self._latest
        if stamp != latest[0]:
            self._latest = latest = stamp, self.stream.get()
        return latest


_PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPYS = np.random.get_state.__self__  # type: ignore[attr-defined]
_PYTHON = RandomState(random.getstate, random.setstate)
_NUMPY = RandomState(partial(np.random.get_state, legacy=False), np.random.set_state)
_SHARED = (
    _LazyState(_PYTHON, lambda: (_raw_fields(_PYTHONS), _PYTHONS.gauss_next)),
    _LazyState(_NUMPY, lambda: _raw_fields(_NUMPYS) + _raw_fields(np.random.get_bit_generator())),  # type: ignore[attr-defined]
)


class SharedDraws:
    """Python's and NumPy's global state, noted as a call begins."""

    def __init__(self) -> None:
        python, numpy = _SHARED
        outer = getattr(getattr(sys.getprofile(), "func", None), "__self__", None)
        # A replay around this call may be waiting to rewind, and would take a read of the state for a draw.
        start = (None, outer.python_start) if isinstance(outer, MovedDraws) else python.get()
        self._noted = [(python, *start), (numpy, *numpy.get())]

    def moved(self) -> list[tuple[RandomState, Any]]:
        """Each of the two that something has drawn from since, with its earlier state."""
        return [(source.stream, state) for source, stamp, state in self._noted if source.stamp() != stamp]


def rewind(stream: RandomState, state: Any, undo: Undo) -> None:
    undo.callback(stream.set, stream.get())
    stream.set(state)


class MovedDraws:
    """The shared generators that moved during a first run. A loader's thread may have moved them.

    That thread must not find them rewound, or it would draw its samples again.
    """

    def __init__(self, region: Region, moved: list[tuple[RandomState, Any]]) -> None:
        self._region = region
        self._starts = dict(moved)
        self._python_end = random.getstate() if _PYTHON in self._starts else None

    @property
    def python_start(self) -> Any:
        return self._starts[_PYTHON]

    def excluding_other_threads(self) -> AbstractContextManager[Any]:
        """The context to `rewind` in. NumPy's lock is reentrant from version 2.4."""
        if _NUMPY not in self._starts or threading.active_count() == 1:
            return nullcontext()
        lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
        return lock if isinstance(lock, type(threading.RLock())) else nullcontext()

    def rewind(self, undo: Undo) -> None:
        if _NUMPY in self._starts:
            rewind(_NUMPY, self._starts[_NUMPY], undo)
        if _PYTHON not in self._starts:
            return
        if (
            threading.active_count() == 1
            or self._region.habits.draws_from_python
            or sys.getprofile() is not None
        ):
            self._rewind_python(undo)
        else:  # Python's generator has no lock, so wait and see whether this thread draws at all
            undo.callback(sys.setprofile, None)
            sys.setprofile(partial(self._rewind_at_first_draw, undo))

    def _rewind_at_first_draw(self, undo: Undo, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
        elif event == "call" and frame.f_globals is vars(random):
            owner = frame.f_locals.get("self")
        else:
            return
        if owner is _PYTHONS:
            sys.setprofile(None)
            self._region.habits.draws_from_python = True
            self._rewind_python(undo)

    def _rewind_python(self, undo: Undo) -> None:
        rewind(_PYTHON, self._starts[_PYTHON], undo)
        if threading.active_count() > 1:
            undo.callback(self._compare_ends)

    def _compare_ends(self) -> None:
        if random.getstate() != self._python_end:
            self._region.note_interference()
