"""A few of a tensor's elements, cheap enough to take of every saved tensor in every call."""

import ctypes
import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.tensors import address_of, has_storage, hidden_from_modes, storage_address_of
from ckconf.runtime.replay.fingerprint import memory_order
from ckconf.runtime.tensors import is_gapless, is_shape_only, is_strided, plain_data, was_freed

Sample = bytes | int | Tensor | None  # None matches anything

_WHOLE_BYTES = 1024  # up to which a CPU's sample has every element
_FEW_WORDS = 1 << 13  # up to which NumPy takes longer to call than it saves
_MOST_WORDS = 1024  # or a little more. Each is a miss of the cache.
_DEVICE_BYTES = 512  # the least that CUDA's allocator hands out
# All of memory as one buffer, so that reading a tensor takes no op. A buffer cannot begin at zero.
_START = 8
_BYTES: Any = memoryview((ctypes.c_char * 2**60).from_address(_START)).cast("B")
_WORDS = _BYTES.cast("Q")


def sample(tensor: Tensor, *, as_values: bool = False) -> Sample:
    """A CPU's is a hash, unless `as_values`."""
    if not is_strided(tensor) and not is_strided(tensor := plain_data(tensor)):
        return None
    if is_shape_only(tensor) or not has_storage(tensor) or not tensor.numel() or was_freed(tensor):
        return None
    width, is_cpu = tensor.element_size(), tensor.is_cpu
    if is_cpu and not as_values and is_gapless(tensor):
        return _hash_of(address_of(tensor) - _START, tensor.nbytes)
    sizes, strides = _lattice(tensor.shape, tensor.stride(), width, is_cpu)
    if is_cpu:
        steps = [stride * width for stride in strides]
        values = np.ndarray(sizes, f"V{width}", _BYTES, address_of(tensor) - _START, steps).tobytes()
        return values if as_values else hash(values)
    # What needs no gradient may be a kernel's scratch space, and only a second replay could tell.
    if not (tensor.is_floating_point() and (as_values or tensor.requires_grad or tensor.ndim < 2)):
        return None
    with hidden_from_modes():
        return tensor.detach().as_strided(sizes, strides).clone(memory_format=torch.contiguous_format)


def quick_sample(tensor: Tensor, storage: torch.UntypedStorage | None) -> Sample:
    """`sample`, in a fifth of the time for a CPU's tensor that fills its storage."""
    if storage is None or type(tensor) is not Tensor or not tensor.is_cpu:
        return sample(tensor)
    nbytes = storage.nbytes()
    is_whole = nbytes and nbytes == tensor.nbytes and (address := storage_address_of(tensor))
    return _hash_of(address - _START, nbytes) if is_whole else sample(tensor)


def _hash_of(start: int, nbytes: int) -> int:
    if nbytes <= _WHOLE_BYTES:
        return hash(_BYTES[start : start + nbytes].tobytes())
    count, step = nbytes // 8, _step_for(nbytes // 8)
    if start % 8 or count > _FEW_WORDS:
        return int(np.add.reduce(np.ndarray(-(-count // step), np.uint64, _BYTES, start, 8 * step)))
    return hash(_WORDS[start // 8 : start // 8 + count : step].tobytes())


@lru_cache(maxsize=1024)
def _step_for(total: int) -> int:
    """A prime, so that the sample moves across the columns as it goes down the rows."""
    return _prime_near(max(math.isqrt(total) // 4, total // _MOST_WORDS), is_below=True)


@lru_cache(maxsize=1024)
def _lattice(shape: Any, strides: Any, width: int, is_cpu: bool) -> tuple[list[int], list[int]]:
    """The sizes and strides of a sample."""
    sizes, strides = memory_order(shape, strides)
    total = math.prod(sizes)
    thinning = _step_for(total) if is_cpu else -(-total * width // _DEVICE_BYTES)
    for axis in reversed(range(len(sizes))):
        step = _prime_near(min(thinning, sizes[axis]), is_cpu)
        kept = -(-sizes[axis] // step)
        thinning = -(-thinning * kept // sizes[axis])
        sizes[axis], strides[axis] = kept, strides[axis] * step
    return sizes, strides


def _prime_near(number: int, is_below: bool) -> int:
    """Odd, so that it falls on every column of a width that is a power of two."""
    candidates = range(number, 0, -1) if is_below else range(number, 2 * number + 1)
    primes = (n for n in candidates if n % 2 and all(n % each for each in range(3, math.isqrt(n) + 1, 2)))
    return next(primes) if number > 1 else 1
