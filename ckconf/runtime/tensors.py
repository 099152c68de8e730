"""Small facts about tensors, and copies of them, that the rest of the runtime shares."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ckconf._torch.estimating import has_own_dispatch
from ckconf._torch.ops import without_function_modes
from ckconf._torch.tensors import any_mode_is_on, base_of, detach_unseen, hidden_from_modes, is_fake
from ckconf._torch.tiling import without_dispatch_modes

_REAL_TYPES = (Tensor, nn.Parameter)
_NOTHING = nullcontext()
_Entry = TypeVar("_Entry")


class ByStorage(dict[weakref.ref[torch.UntypedStorage], _Entry]):
    """Entries that go with their storages: a `WeakKeyDictionary` quick enough to use in every op.

    It refers to itself while it has any, so `clear` it when done.
    """

    def find(self, tensor: Tensor) -> _Entry | None:
        return self.get(weakref.ref(tensor.untyped_storage()))

    def add(self, tensor: Tensor, entry: _Entry) -> _Entry:
        self[weakref.ref(tensor.untyped_storage(), self._forget)] = entry
        return entry

    def _forget(self, reference: weakref.ref[torch.UntypedStorage]) -> None:
        self.pop(reference, None)  # `clear` may be what has freed it


def has_foreign_memory(tensor: Tensor) -> bool:
    """Whether a CPU's tensor lies in memory that is not torch's alone, which NumPy can write to unseen."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def is_strided(tensor: Tensor) -> bool:
    """Whether storage, dtype, shape, strides and offset say all there is to say about the tensor."""
    return (
        (type(tensor) in _REAL_TYPES or is_fake(tensor))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for sparse tensors and for subclasses. Quicker than asking `is_strided` first."""
    has_storage = (type(tensor) in _REAL_TYPES or is_fake(tensor)) and tensor.layout is torch.strided
    return tensor.untyped_storage() if has_storage else None


def memory_of(tensor: Any) -> object:
    """What a tensor shares with its views: its storage, or an offloaded weight's part. Else None."""
    return tensor.part if is_offloaded(tensor) else storage_of(tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class handles every op itself, as DTensor does."""
    return has_own_dispatch(type(tensor))


def is_offloaded(tensor: Tensor | type) -> bool:
    """Whether the tensor is a weight that `offload_weights` keeps off the device, or a view of one."""
    return hasattr(tensor, "is_offloaded")


def plain_data(tensor: Tensor) -> Tensor:
    """A strided tensor with this one's bits, where it is jagged, conjugated or of a thin subclass."""
    if is_strided(tensor) or is_shape_only(tensor):
        return tensor
    if tensor.layout is torch.jagged:
        with torch.no_grad():
            return tensor.values()
    if is_wrapper(tensor):
        return tensor
    with hidden_from_modes():
        tensor = tensor.detach()
        return tensor.conj() if tensor.is_conj() else tensor


def is_shape_only(tensor: Tensor) -> bool:
    """Whether the tensor has a shape but no values, as in an estimate."""
    return tensor.is_meta or (type(tensor) not in _REAL_TYPES and is_fake(tensor))


def any_is_shape_only(tensors: list[Tensor]) -> bool:
    return any(map(attrgetter("is_meta"), tensors)) or any(map(is_fake, set(map(type, tensors))))


def is_parameter(tensor: Tensor) -> bool:
    """Whether the tensor is a parameter or a view of one, such as the transpose that `Linear` saves."""
    return is_parameter_itself(base_of(tensor))


def is_parameter_itself(tensor: Tensor) -> bool:
    kind = type(tensor)  # isinstance is slow for Parameter
    return kind is nn.Parameter or (kind is not Tensor and isinstance(tensor, nn.Parameter))


def is_plain_parameter(tensor: Tensor) -> bool:
    """Whether it is a `Parameter` of no subclass, or stands for one in an estimate."""
    if (kind := type(tensor)) is nn.Parameter:
        return True
    return is_parameter_itself(tensor) and is_shape_only(tensor) and not issubclass(kind, nn.Parameter)


def was_freed(tensor: Tensor) -> bool:
    """Whether the storage was emptied under the tensor, as FSDP does to a weight between uses."""
    return (
        type(tensor) in _REAL_TYPES
        and tensor.layout is torch.strided
        and tensor.untyped_storage().nbytes() == 0 < tensor.numel()
    )


def bookkeeping(tensor: Tensor) -> AbstractContextManager[None]:
    """The context for ckconf's own ops on `tensor`. Subclasses need their dispatch to work at all."""
    if type(tensor) in _REAL_TYPES:
        return hidden_from_modes() if any_mode_is_on() else _NOTHING
    return without_function_modes() if is_fake(tensor) else _NOTHING


@contextmanager
def unseen(is_fake: bool) -> Iterator[None]:
    """Hides ckconf's own ops from every mode. Tensors without data still need their class's dispatch."""
    with without_dispatch_modes() if is_fake else hidden_from_modes(), without_function_modes():
        yield


def alias(tensor: Tensor) -> Tensor:
    """The same memory and version counter, with no tie to the graph."""
    if type(tensor) in _REAL_TYPES:
        return detach_unseen(tensor)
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
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_gapless(tensor: Tensor) -> bool:
    """Whether some order of the axes is contiguous."""
    return tensor.is_contiguous() or (0 not in tensor.stride() and span_of(tensor) == tensor.numel())


def duplicate(tensor: Tensor, device: torch.device | None = None, *, non_blocking: bool = False) -> Tensor:
    """A detached copy with the same strides, since kernels round differently on other layouts."""
    with bookkeeping(tensor):
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if not is_strided(tensor) or tensor.is_contiguous():
            return (
                tensor.clone() if device is None else tensor.to(device, copy=True, non_blocking=non_blocking)
            )
        span = tensor.as_strided((span_of(tensor),), (1,))
        copy = span.to(device or tensor.device, copy=True, non_blocking=non_blocking)
        return copy.as_strided(tensor.shape, tensor.stride())


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses, in a fixed order."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            if type(item) is Tensor:
                yield item
            elif item is not None:
                yield from tensors_in(item)
    elif isinstance(value, (dict, Mapping)):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])
