"""The CUDA stub's controls, for a process started by `tests/cuda_stub/run`. See docs/testing.md."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

RUN = Path(__file__).with_name("run")

_process = ctypes.CDLL(None) if sys.platform == "linux" else None
_ReadCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)


def is_active() -> bool:
    """Whether this process's GPUs are the stub's."""
    return hasattr(_process, "stub_count")


def _function(name: str, result: type | None, *arguments: type) -> Callable:
    if not is_active():
        raise RuntimeError(f"the CUDA stub is not loaded: start this process with {RUN}")
    return ctypes.CFUNCTYPE(result, *arguments)((name, _process))


def _count(name: str) -> int:
    return _function("stub_count", ctypes.c_int64, ctypes.c_char_p)(name.encode())


@dataclass
class Counts:
    """Waits for a device, kernel launches, and bytes copied in each direction."""

    syncs: int = 0
    launches: int = 0
    to_device: int = 0
    to_host: int = 0
    on_device: int = 0


@contextmanager
def counting() -> Iterator[Counts]:
    """Count what all threads do inside the block. The result is filled in when the block ends."""
    counts, before = Counts(), {field.name: _count(field.name) for field in fields(Counts)}
    try:
        yield counts
    finally:
        for name, start in before.items():
            setattr(counts, name, _count(name) - start)


def contexts() -> set[int]:
    """The devices that any thread has selected or given work."""
    bits = _count("contexts")
    return {device for device in range(bits.bit_length()) if bits >> device & 1}


@contextmanager
def capacity(nbytes: int) -> Iterator[None]:
    """Give each device this much memory inside the block.

    What the allocator already holds counts against it, so call `torch.cuda.empty_cache()` first.
    `mem_get_info` follows the change; `get_device_properties`, which torch reads once, does not.
    """
    if nbytes < 0:
        raise ValueError(f"a capacity cannot be negative: {nbytes}")
    set_capacity = _function("stub_set_capacity", None, ctypes.c_size_t)
    before = _function("stub_capacity", ctypes.c_size_t)()
    set_capacity(int(nbytes))
    try:
        yield
    finally:
        set_capacity(before)


@contextmanager
def on_read(callback: Callable[[int, int], None]) -> Iterator[None]:
    """Call `callback(address, nbytes)` after each copy to the host, in the thread that made it."""
    install, function = _function("stub_on_read", None, ctypes.c_void_p), _ReadCallback(callback)
    install(function)
    try:
        yield
    finally:
        install(None)
