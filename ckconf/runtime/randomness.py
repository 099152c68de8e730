"""Every source of random numbers that a region can draw from, behind one pair of methods."""

import ctypes
import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from ckconf.devices import RandomState, backend_of, devices_in_use, generator_state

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


class _NumPyState:
    """NumPy's global state. Exporting it takes as long as a small layer, so it waits for a draw."""

    def __init__(self) -> None:
        self._latest: tuple[bytes, Any] = b"", None

    def get(self) -> tuple[bytes, Any]:
        owner = np.random.get_state.__self__  # type: ignore[attr-defined]
        stamp = _raw_fields(owner) + _raw_fields(np.random.get_bit_generator())  # type: ignore[attr-defined]
        latest = self._latest
        if stamp != latest[0]:
            self._latest = latest = stamp, np.random.get_state(legacy=False)
        return latest


class SharedDraws:
    """Python's and NumPy's global state, noted as a call begins.

    Other threads draw from these too, so they are rewound only for a call during which they moved.
    """

    _numpy = _NumPyState()

    def __init__(self) -> None:
        self._python_state = random.getstate()
        self._numpy_stamp, self._numpy_state = self._numpy.get()

    def moved(self) -> list[tuple[RandomState, Any]]:
        streams = []
        if random.getstate() != self._python_state:
            streams.append((RandomState(random.getstate, random.setstate), self._python_state))
        if self._numpy.get()[0] != self._numpy_stamp:
            numpy = RandomState(partial(np.random.get_state, legacy=False), np.random.set_state)
            streams.append((numpy, self._numpy_state))
        return streams
