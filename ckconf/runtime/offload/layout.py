"""Which tensors can move, and which bytes of their storage move with them."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ckconf._torch.tensors import has_storage, past_fake_tensor_cache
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


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a tensor's elements lie in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # in bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        start = int(tensor.storage_offset()) * tensor.element_size()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), start)

    @property
    def stop(self) -> int:
        """The byte after the last element."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.dtype.itemsize

    @property
    def unexpanded_shape(self) -> tuple[int, ...]:
        return tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        """Whether every byte from `start` to `stop` belongs to exactly one element."""
        expected = 1
        for stride, size in sorted(zip(self.strides, self.unexpanded_shape, strict=True)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True

    @property
    def is_scattered(self) -> bool:
        nbytes = math.prod(self.unexpanded_shape) * self.dtype.itemsize
        return nbytes < _MIN_FILL * (self.stop - self.start)

    def covers(self, other: "Layout") -> bool:
        """Whether each of the other's bytes is certain to be one of these."""
        return self == other or (self.is_dense and self.start <= other.start and other.stop <= self.stop)

    def extent(self, storage_bytes: int) -> range:
        """The bytes to move for this tensor's sake."""
        if not self.is_dense and 2 * (self.stop - self.start) > storage_bytes:
            # Its gaps are likely to be saved next, as with the q, k and v of one projection.
            return range(storage_bytes)
        return range(self.start - self.start % _ALIGNMENT, self.stop)

    def view(self, like: Tensor, storage: torch.UntypedStorage, shift: int = 0) -> Tensor:
        """This tensor over a storage in which its bytes lie `shift` further on."""
        offset = (self.start + shift) // self.dtype.itemsize
        with bookkeeping(like):
            view = like.new_empty(0, dtype=self.dtype)
            with past_fake_tensor_cache(view):
                return view.set_(storage, offset, self.shape, self.strides)

    def pack(self, tensor: Tensor) -> Tensor:
        """A copy of the elements without the gaps."""
        with bookkeeping(tensor):
            return tensor.as_strided(self.unexpanded_shape, self.strides).contiguous()

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`. Strides are restored since they too decide which kernel runs."""
        lead = self.start % _ALIGNMENT // self.dtype.itemsize
        with bookkeeping(packed):
            room = packed.new_empty(lead + (self.stop - self.start) // self.dtype.itemsize)
            room.as_strided(self.unexpanded_shape, self.strides, lead).copy_(packed)
            return room.as_strided(self.shape, self.strides, lead)
