"""Small facts about tensors, and copies of them, that the rest of the runtime shares."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch import base_of, hidden_from_modes, is_fake

_REAL_TYPES = (Tensor, nn.Parameter)


def is_strided(tensor: Tensor) -> bool:
    """Whether storage, dtype, shape, strides and offset say all there is to say about the tensor."""
    return (
        (type(tensor) in _REAL_TYPES or is_fake(tensor))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_imaginary(tensor: Tensor) -> bool:
    """Whether the tensor has a shape but no values, as in an estimate."""
    return is_fake(tensor) or tensor.is_meta


def is_parameter(tensor: Tensor) -> bool:
    """Whether the tensor is a parameter or a view of one, such as the transpose that `Linear` saves."""
    return isinstance(base_of(tensor), nn.Parameter)


def was_freed(tensor: Tensor) -> bool:
    """Whether the storage was emptied under the tensor, as FSDP does to a weight between uses."""
    return (
        type(tensor) in _REAL_TYPES
        and is_strided(tensor)
        and tensor.untyped_storage().nbytes() == 0 < tensor.numel()
    )


def bookkeeping(tensor: Tensor) -> AbstractContextManager[None]:
    """The context for ckconf's own ops on `tensor`. Subclasses need their dispatch to work at all."""
    return hidden_from_modes() if type(tensor) in _REAL_TYPES else nullcontext()


def alias(tensor: Tensor) -> Tensor:
    """The same memory and version counter, with no tie to the graph."""
    with bookkeeping(tensor):
        return tensor.detach()


def version_witness(tensor: Tensor) -> Tensor | None:
    """A tensor that shares `tensor`'s version counter but does not keep its memory alive."""
    if type(tensor) not in _REAL_TYPES or not is_strided(tensor):
        return None
    with hidden_from_modes():
        witness = tensor.detach()
        witness.data = witness.new_empty(0)
    return witness


def whole_storage(tensor: Tensor) -> Tensor:
    """All of the tensor's storage, as one flat detached tensor."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    with bookkeeping(tensor):
        return tensor.detach().as_strided((length,), (1,), 0)


def span_of(tensor: Tensor) -> int:
    """How many elements of storage lie from the tensor's first to its last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def duplicate(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A detached copy with the same strides, since kernels round differently on other layouts."""
    with bookkeeping(tensor):
        tensor = tensor.detach()
        if not is_strided(tensor) or tensor.is_contiguous():
            return tensor.clone() if device is None else tensor.to(device, copy=True)
        span = tensor.as_strided((span_of(tensor),), (1,))
        return span.to(device or tensor.device, copy=True).as_strided(tensor.shape, tensor.stride())


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
