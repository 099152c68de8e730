"""A small digest of all of a tensor's elements, to tell whether two runs gave the same values.

On an accelerator it is made and compared there. It takes under 1 KiB, and nothing waits for the device
until a batch of digests is compared.
"""

import ctypes
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.ops import without_autocast
from ckconf._torch.tensors import address_of, has_storage, hidden_from_modes
from ckconf.runtime.tensors import is_gapless, is_shape_only, is_strided, plain_data, span_of

_MOST_CHUNKS = 64
# Sums over every so-manieth element see the order inside a chunk. Few widths are multiples of a prime.
# A GPU's scratch space grows with the number, and a CPU needs a large one to use its vector units.
_COLUMNS, _CPU_COLUMNS = 13, 251
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(slots=True, eq=False)
class Fingerprint:
    """`data` has checksums. If `chunks` is not zero, they follow magnitudes in float32: the sum of each
    chunk, the norm of each chunk, and the sum of each column.
    """

    data: bytes | Tensor
    dtype: torch.dtype
    size: int  # elements
    is_cpu: bool
    chunks: int = 0
    columns: int = 0


def fingerprint(tensor: Tensor, *, magnitudes: bool = False) -> Fingerprint | None:
    """None where there are no values to read. `magnitudes` lets `noise` say how far two tensors differ."""
    if not is_strided(tensor) and not is_strided(tensor := plain_data(tensor)):
        return None
    if is_shape_only(tensor) or not has_storage(tensor) or (size := tensor.numel()) == 0:
        return None
    is_dense = is_gapless(tensor)
    end = tensor.storage_offset() + (size if is_dense else span_of(tensor))
    if tensor.untyped_storage().nbytes() < end * tensor.element_size():
        return None  # freed, as by FSDP
    if is_dense and tensor.is_cpu and not magnitudes:
        return _of_dense_memory(tensor)
    with hidden_from_modes(), without_autocast():
        values = _in_memory_order(tensor.detach())
        if tensor.is_cpu and not magnitudes and values.is_contiguous():
            return _of_dense_memory(values)
        bits = values.view(_INTEGER_OF_WIDTH[values.element_size()])
        chunks = columns = 0
        if magnitudes and values.is_floating_point() and values.element_size() > 1:
            parts = [*_magnitudes(values), _sums(_chunked(bits))]
            chunks, columns = len(parts[0]), len(parts[2])
        else:
            parts = _checksums(bits)
        data = torch.cat([part.view(torch.uint8) for part in parts])
        kept = data.numpy().tobytes() if tensor.is_cpu else data
    return Fingerprint(kept, values.dtype, values.numel(), tensor.is_cpu, chunks, columns)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A view of each element once, with the widest stride first. It is flat if the tensor has no gaps."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.as_strided(*memory_order(tensor.shape, tensor.stride()))


def memory_order(shape: Sequence[int], steps: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes and strides of such a view."""
    sizes, strides = [1], [1]
    for stride, size in sorted(zip(steps, shape, strict=True)):
        if size < 2 or not stride:
            continue
        if stride == sizes[0] * strides[0]:
            sizes[0] *= size
        else:
            sizes.insert(0, size)
            strides.insert(0, stride)
    if sizes[-1] == 1 and len(sizes) > 1:
        del sizes[-1], strides[-1]
    return sizes, strides


def _chunked(tensor: Tensor) -> Tensor:
    """Windows along the first axis. They overlap a little, so that one view covers any length."""
    length, *rest = tensor.shape
    chunks = min(_MOST_CHUNKS, math.isqrt(length))
    step = length // chunks
    return tensor.as_strided(
        (chunks, length - step * (chunks - 1), *rest), (step * tensor.stride(0), *tensor.stride())
    )


def _column_sums(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    *rest, length = tensor.shape
    *strides, stride = tensor.stride()
    columns = min(_COLUMNS, length)
    table = tensor.as_strided((*rest, length // columns, columns), (*strides, columns * stride, stride))
    return table.sum(tuple(range(tensor.ndim)), dtype=dtype)


def _sums(chunks: Tensor) -> Tensor:
    return chunks.sum(tuple(range(1, chunks.ndim)), dtype=chunks.dtype)


def _checksums(bits: Tensor) -> list[Tensor]:
    chunks = _chunked(bits)
    # An even number of flipped signs cancels out of a sum of bits, but moves their maximum.
    return [_sums(chunks), chunks.amax(tuple(range(1, chunks.ndim))), _column_sums(bits, bits.dtype)]


def _of_dense_memory(tensor: Tensor) -> Fingerprint:
    """One pass over a CPU's memory. Unlike `Tensor.numpy`, it leaves the storage resizable and shared."""
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(address_of(tensor))
    # The number of rows is odd, so that flipping every sign does not cancel out.
    rows = max(0, (len(memory) // (8 * _CPU_COLUMNS) - 1) | 1)
    words: np.ndarray = np.ndarray((rows, _CPU_COLUMNS), np.uint64, memory)
    data = np.add.reduce(words).tobytes() + memory[words.nbytes :] if rows else memory.raw
    return Fingerprint(data, tensor.dtype, tensor.numel(), is_cpu=True)


def _magnitudes(values: Tensor) -> list[Tensor]:
    # An accelerator widens 16 bits as it reads them. A CPU would first make a wider copy.
    dtype = values.dtype if values.is_cpu else torch.promote_types(values.dtype, torch.float32)
    chunks = _chunked(values)
    axes = tuple(range(1, chunks.ndim))
    parts = (
        chunks.sum(axes, dtype=dtype),
        torch.linalg.vector_norm(chunks, dim=axes, dtype=dtype),
        _column_sums(values, dtype),
    )
    return [part.float() for part in parts]


Pair = tuple[Fingerprint | None, Fingerprint | None]


def differing(pairs: Sequence[Pair]) -> list[int]:
    """The places of the pairs that differ. None matches anything. If all match, each device syncs once."""
    places = []
    waiting: defaultdict[torch.device, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
    for place, (one, other) in enumerate(pairs):
        if one is None or other is None:
            continue
        if not are_comparable(one, other):
            places.append(place)
        elif isinstance(one.data, Tensor) and isinstance(other.data, Tensor):
            waiting[one.data.device].append((place, one.data, other.data.to(one.data.device)))
        elif one.data != other.data:
            places.append(place)
    for entries in waiting.values():
        indices, ones, others = zip(*entries, strict=True)
        with hidden_from_modes():
            if torch.equal(torch.cat(ones), torch.cat(others)):
                continue
        read = _read([*ones, *others])
        places += [place for at, place in enumerate(indices) if read[at] != read[at + len(ones)]]
    return sorted(places)


def are_comparable(one: Fingerprint, other: Fingerprint) -> bool:
    return (one.dtype, one.size, one.is_cpu, one.chunks, len(one.data)) == (
        other.dtype,
        other.size,
        other.is_cpu,
        other.chunks,
        len(other.data),
    )


def on_host(fingerprints: Sequence[Fingerprint]) -> list[bytes]:
    """The `data` of each, with one wait for each device."""
    by_device: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for each in fingerprints:
        if isinstance(each.data, Tensor):
            by_device[each.data.device].append(each.data)
    read = {device: iter(_read(tensors)) for device, tensors in by_device.items()}
    return [next(read[e.data.device]) if isinstance(e.data, Tensor) else e.data for e in fingerprints]


def _read(tensors: list[Tensor]) -> list[bytes]:
    with hidden_from_modes():
        data = torch.cat(tensors).cpu().numpy().tobytes()
    return [data[start:end] for start, end in pairwise(accumulate(map(len, tensors), initial=0))]
