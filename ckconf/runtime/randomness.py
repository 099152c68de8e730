"""Every source of random numbers that a region can draw from, behind one pair of methods."""

import ctypes
import random
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch


class Stream(NamedTuple):
    """State that is read and written whole."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]


def generator_stream(generator: torch.Generator) -> Stream:
    if generator.device.type != "cpu":
        return Stream(generator.get_state, generator.set_state)
    # A CPU generator's state as a tensor is 5 KB that would count as the step's memory.
    return Stream(generator.clone_state, lambda saved: generator.set_state(saved.get_state()))


_CPU = generator_stream(torch.default_generator)
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def device_stream(device: torch.device) -> Stream:
    if device.type in ("cpu", "meta"):
        return _CPU
    backend = torch.get_device_module(device)
    return Stream(partial(backend.get_rng_state, device), lambda state: backend.set_rng_state(state, device))


def torch_streams(devices: Iterable[torch.device]) -> list[Stream]:
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        accelerators.add(torch.device("cuda", torch.cuda.current_device()))
    return [_CPU, *map(device_stream, accelerators)]


def stream_of(source: object) -> Stream | None:
    """The stream of a generator that a module or an argument owns."""
    if isinstance(source, torch.Generator):
        return generator_stream(source)
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return Stream(source.getstate, source.setstate)
    if isinstance(source, np.random.RandomState):
        return Stream(partial(source.get_state, legacy=False), source.set_state)
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return Stream(lambda: bits.state, partial(setattr, bits, "state"))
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

    def moved(self) -> list[tuple[Stream, Any]]:
        streams = []
        if random.getstate() != self._python_state:
            streams.append((Stream(random.getstate, random.setstate), self._python_state))
        if self._numpy.get()[0] != self._numpy_stamp:
            numpy = Stream(partial(np.random.get_state, legacy=False), np.random.set_state)
            streams.append((numpy, self._numpy_state))
        return streams
