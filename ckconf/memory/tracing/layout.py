"""A tensor's shape and place in its storage, and the walk over an op's arguments."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch

_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)  # type: ignore[arg-type]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """The size of the smallest storage that can hold the tensor."""
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """A real or meta tensor of this layout that views `storage`."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


def mapped(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to each instance of `kind` in it.

    An op's arguments and results nest only in lists, tuples and a dict, so this beats a pytree severalfold.
    """
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)([mapped(item, kind, function) for item in value])
    return value


def leaves(value: Any, kind: type) -> list[Any]:
    """The instances of `kind`, in the order in which `mapped` meets them."""
    found = []
    for item in value.values() if type(value) is dict else value if type(value) in _SEQUENCES else (value,):
        if isinstance(item, kind):
            found.append(item)
        elif type(item) in _CONTAINERS and item:
            found += leaves(item, kind)
    return found
