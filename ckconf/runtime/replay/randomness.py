"""Every source of random numbers that a region can draw from, behind one pair of methods."""

import ctypes
import random
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch

from ckconf._torch.tensors import hidden_from_modes
from ckconf.devices import RandomState, backend_of, devices_in_use, generator_state
from ckconf.errors import RecomputeError
from ckconf.graph.ops import OpFacts
from ckconf.runtime.region import Region
from ckconf.runtime.replay.probe import WriteWatcher
from ckconf.runtime.undo import Undo

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_Result = TypeVar("_Result")
_CPU = backend_of(torch.device("cpu")).random_state()


def torch_streams(devices: Iterable[torch.device]) -> list[RandomState]:
    return [_CPU, *device_streams(devices)]


def device_streams(devices: Iterable[torch.device]) -> list[RandomState]:
    """The default generators of the current accelerator and of `devices`."""
    accelerators = {device for device in (*devices, *devices_in_use()) if device.type not in ("cpu", "meta")}
    return [backend_of(device).random_state() for device in accelerators]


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


def is_shared(generator: object) -> bool:
    """Whether it is a global one, from which a loader's thread may draw."""
    return generator is _PYTHONS or generator is _NUMPYS or generator is torch.default_generator


def _torchs_stamp(generator: torch.Generator = torch.default_generator) -> bytes:
    with hidden_from_modes():
        return generator.get_state().numpy().tobytes()


_TORCHS = _LazyState(_CPU, _torchs_stamp)


class SharedDraws:
    """Python's and NumPy's global state, noted as a call begins."""

    def __init__(self, *, with_torchs: bool = False) -> None:
        python, numpy = _SHARED
        outer = getattr(getattr(sys.getprofile(), "func", None), "__self__", None)
        # A replay around this call may be waiting to rewind, and would take a read of the state for a draw.
        start = (python.stamp(), outer.python_start) if isinstance(outer, MovedDraws) else python.get()
        self._noted = [(python, *start), (numpy, *numpy.get())]
        self._noted += [(_TORCHS, *_TORCHS.get())] if with_torchs else []

    def moved(self, *, or_not: bool = False) -> list[tuple[RandomState, Any]]:
        """Each that something has drawn from since, with its earlier state."""
        return [(each.stream, state) for each, stamp, state in self._noted if or_not or each.stamp() != stamp]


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
            rewind(_PYTHON, self._starts[_PYTHON], undo)
        else:  # Python's generator has no lock, so wait and see whether this thread draws at all
            present: list[Any] = []  # noted at the draw, when an inner region's `Undo` may be open
            undo.callback(lambda: present and _PYTHON.set(*present))
            undo.callback(sys.setprofile, None)
            sys.setprofile(partial(self._rewind_at_first_draw, present))

    def _rewind_at_first_draw(self, present: list[Any], frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
        elif event == "call" and frame.f_globals is vars(random):
            owner = frame.f_locals.get("self")
        else:
            return
        if owner is _PYTHONS:
            sys.setprofile(None)
            self._region.habits.draws_from_python = True
            present.append(_PYTHON.get())
            _PYTHON.set(self._starts[_PYTHON])


class CpuDraws:
    """torch's CPU generator, which has no lock. While another thread lives, it is rewound only on need."""

    def __init__(self, region: Region, *, may_be_shared: bool) -> None:
        self._region, self.start = region, (_CPU, _CPU.get())
        self._may_be_shared = may_be_shared
        self._end: Any = None
        self._is_left_alone = False

    def end_first_run(self) -> None:
        if self._may_be_shared and not self._region.habits.draws_from_torch and threading.active_count() > 1:
            self._end = _CPU.get()

    def attempt(self, replay: Callable[[], _Result]) -> _Result:
        """Run and check a replay with the generator left alone, and again if that was not enough."""
        habits = self._region.habits
        if self._end is None or habits.draws_from_torch:
            return replay()
        if habits.communicates and self._has_moved():  # the other ranks would not join in a second try
            return replay()
        present, self._is_left_alone = _CPU.get(), True
        try:
            result = replay()
            is_enough = not habits.draws_from_torch and torch.initial_seed() == present.initial_seed()
            if is_enough or habits.communicates:
                return result
        except RecomputeError:
            if habits.communicates:
                raise
        finally:
            self._is_left_alone = False
        habits.draws_from_torch = True
        _CPU.set(present)
        return replay()

    def rewound(self, undo: Undo) -> AbstractContextManager[Any]:
        """The context for a replay's forward."""
        if not self._is_left_alone:
            rewind(*self.start, undo)
            return nullcontext()
        return _StopAtDraw(self._region) if self._region.habits.seeds or self._has_moved() else nullcontext()

    def _has_moved(self) -> bool:
        return _torchs_stamp(self.start[1]) != _torchs_stamp(self._end)


class _StopAtDraw(WriteWatcher):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    def before(self, facts: OpFacts, args: Any, kwargs: Any) -> None:
        if torch.Tag.nondeterministic_seeded in getattr(facts.op, "tags", ()) and facts.family != "attention":
            like = next((each for each in args if isinstance(each, torch.Tensor)), torch.empty(0))
            is_global = (
                kwargs.get("generator") is None or kwargs["generator"].initial_seed() == torch.initial_seed()
            )
            if is_global and (kwargs.get("device") or like.device).type == "cpu":
                self._region.habits.draws_from_torch = True
                raise self._region.refusal("it draws from the CPU's generator")
