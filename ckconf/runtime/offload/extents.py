"""Which tensors can move, and which bytes of their storage move with them."""

import math

import torch
from torch import Tensor

from ckconf._torch.tensors import has_storage, past_fake_tensor_cache
from ckconf.runtime.layout import Layout
from ckconf.runtime.tensors import bookkeeping, is_strided

MIN_BYTES = 1024  # a smaller storage costs more to track than it holds

# Kernels choose their code path, and so their rounding, by a pointer's alignment.
_ALIGNMENT = 256

# A view that fills less than this share of the bytes that it spans is packed before it moves.
_MIN_FILL = 1 / 8


def is_movable(tensor: Tensor) -> bool:
    """Whether the tensor is nothing but bytes in a storage, and the storage is worth freeing."""
    return (
        is_strided(tensor)
        and not tensor.is_inference()
        and has_storage(tensor)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() >= MIN_BYTES
    )


def _unexpanded_shape(layout: Layout) -> tuple[int, ...]:
    return tuple(size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True))


def _is_dense(layout: Layout) -> bool:
    """Whether every byte from `start` to `stop` belongs to exactly one element."""
    expected = 1
    for stride, size in sorted(zip(layout.strides, _unexpanded_shape(layout), strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def is_scattered(layout: Layout) -> bool:
    nbytes = math.prod(_unexpanded_shape(layout)) * layout.dtype.itemsize
    return nbytes < _MIN_FILL * (layout.stop - layout.start)


def covers(layout: Layout, other: Layout) -> bool:
    """Whether each byte of `other` is certain to be one of `layout`."""
    return layout == other or (
        _is_dense(layout) and layout.start <= other.start and other.stop <= layout.stop
    )


def extent(layout: Layout, storage_bytes: int) -> range:
    """The bytes to move for a tensor's sake."""
    if not _is_dense(layout) and 2 * (layout.stop - layout.start) > storage_bytes:
        # Its gaps are likely to be saved next, as with the q, k and v of one projection.
        return range(storage_bytes)
    return range(layout.start - layout.start % _ALIGNMENT, layout.stop)


def view(layout: Layout, like: Tensor, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
    """A tensor of the class of `like`, over a storage in which its bytes lie `shift` further on."""
    offset = (layout.start + shift) // layout.dtype.itemsize
    with bookkeeping(like):
        empty = like.new_empty(0, dtype=layout.dtype)
        with past_fake_tensor_cache(empty):
            return empty.set_(storage, offset, layout.shape, layout.strides)


def pack(layout: Layout, tensor: Tensor) -> Tensor:
    """A copy of the elements without the gaps."""
    with bookkeeping(tensor):
        return tensor.as_strided(_unexpanded_shape(layout), layout.strides).contiguous()


def unpack(layout: Layout, packed: Tensor) -> Tensor:
    """The inverse of `pack`. Strides are restored since they too decide which kernel runs."""
    lead = layout.start % _ALIGNMENT // layout.dtype.itemsize
    with bookkeeping(packed):
        room = packed.new_empty(lead + (layout.stop - layout.start) // layout.dtype.itemsize)
        room.as_strided(_unexpanded_shape(layout), layout.strides, lead).copy_(packed)
        return room.as_strided(layout.shape, layout.strides, lead)
