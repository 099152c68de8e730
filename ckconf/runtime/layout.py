"""Where a tensor's elements lie in its storage."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        # This runs for every saved tensor, and the generated `__new__` would be one more Python call.
        fields = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        return tuple.__new__(cls, fields)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def start(self) -> int:
        """The first element's first byte."""
        return self.offset * self.dtype.itemsize

    @property
    def stop(self) -> int:
        """The byte after the last element, and so the size of the smallest storage that holds the tensor."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """A tensor of this layout that views a real or meta storage, on the storage's device."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def over(self, base: Tensor) -> Tensor:
        """A tensor of this layout in the storage of `base`. It is `base` itself if that has this layout."""
        shape, strides, offset, dtype, _ = self
        if base.dtype is not dtype:
            empty = torch.empty(0, dtype=dtype, device=base.device)
            return empty.set_(base.untyped_storage(), offset, shape, strides)
        if base.shape == shape and base.stride() == strides and base.storage_offset() == offset:
            return base
        return base.as_strided(shape, strides, offset)
