"""A tensor with a shape and a device but no data.

It is deliberately not torch's `FakeTensor`: libraries that see one of those take it that they are being
compiled, and choose another path with other memory.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from ckconf._torch.estimating import (
    forbid_data_access,
    has_own_dispatch,
    make_wrapper_subclass,
    no_torch_function,
    share_storage,
    without_dispatch,
)
from ckconf._torch.ops import OpOverload
from ckconf._torch.stand_ins import python_dispatch_is_off
from ckconf.devices.address import Address
from ckconf.devices.cuda.queue import Task
from ckconf.devices.target import Target
from ckconf.errors import CkconfError
from ckconf.memory.tracing.arguments import leaves, mapped
from ckconf.memory.tracing.ledger import Allocation, Ledger
from ckconf.memory.tracing.values import Formula, KnownValue, UnknownValueError, copied, evaluate
from ckconf.runtime.layout import Layout


class Owner(Protocol):
    """What a shape tensor needs of the tracer that made it."""

    active: bool
    ledger: Ledger
    target: Target

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def read(self, tensor: "ShapeTensor") -> torch.Tensor: ...

    def launch(self, tensors: Iterable[torch.Tensor]) -> None: ...

    def borrow(self, sizes: list[int], beside: torch.Tensor) -> None: ...

    def assume(self, assumption: str) -> None: ...


class StorageInfo:
    """What is known of a shape tensor's storage. As its attribute, this dies with the last view."""

    __slots__ = ("__weakref__", "allocation", "recipe", "tracer", "unbooked")

    def __init__(self, tracer: Owner, allocation: Allocation, recipe: Formula | None) -> None:
        self.tracer, self.allocation, self.recipe = tracer, allocation, recipe
        self.unbooked = 0  # the bytes of a tensor from outside the model and the batch

    def __del__(self) -> None:
        self.tracer.ledger.release(self.allocation)


def info_of(tensor: torch.Tensor) -> StorageInfo:
    return tensor.untyped_storage().info  # type: ignore[attr-defined]


def value_of(tensor: torch.Tensor) -> KnownValue | None:
    recipe = info_of(tensor).recipe
    return None if recipe is None else KnownValue(recipe, Layout.of(tensor))


class ShapeTensor(torch.Tensor):
    is_shape_tensor = True
    __torch_function__ = no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that offloads a weight makes the next one with `type(weight)(data)`."""
        if cls is ShapeTensor:
            return torch.nn.Parameter(*args, **kwargs)
        return super().__new__(cls, *args, **kwargs)

    @staticmethod
    def owning(layout: Layout, storage_bytes: int, info: StorageInfo) -> "ShapeTensor":
        shape, strides, offset, dtype, device = layout
        tensor = make_wrapper_subclass(
            ShapeTensor, shape, strides, offset, None, dtype, device=device, storage_size=storage_bytes
        )
        tensor.untyped_storage().info = info  # type: ignore[attr-defined]
        forbid_data_access(tensor)
        return tensor

    @staticmethod
    def viewing(layout: Layout, base: torch.Tensor) -> "ShapeTensor":
        shape, strides, offset, dtype, device = layout
        tensor = make_wrapper_subclass(ShapeTensor, shape, strides, offset, None, dtype, device=device)
        share_storage(tensor, base)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only outside the tracer: from another thread, or from a cache that outlived the trace."""
        if any(has_own_dispatch(kind) and not issubclass(kind, ShapeTensor) for kind in types):
            return NotImplemented  # another wrapper, such as a jagged tensor, goes first
        tracer = info_of(leaves((args, kwargs), ShapeTensor)[0]).tracer
        if tracer.active:
            return tracer.run(op, args, kwargs or {})
        return op(*mapped(args, ShapeTensor, _after_trace), **mapped(kwargs or {}, ShapeTensor, _after_trace))

    def remembered(self) -> Callable[["ShapeTensor"], None]:
        """A function that gives these values to another shape tensor, as an offload store does."""
        value = value_of(self)

        def write(other: ShapeTensor) -> None:
            info_of(other).recipe = None if value is None else copied(value, Layout.of(other))
            info_of(other).allocation.is_fetched = True

        return write

    def tasks(self) -> list[Task]:
        """The trace's, to which a store adds its copies."""
        return info_of(self).tracer.ledger.tasks

    def leave_ledger(self) -> None:
        """From now on the storage takes none of the device's memory, as a CPU's weight does in a file."""
        info_of(self).tracer.ledger.release(info_of(self).allocation)

    def weight_label(self) -> tuple[Any, str] | None:
        """The kind and the module that the ledger has for the storage, if it is a weight or its scales."""
        allocation = info_of(self).allocation
        return (allocation.kind, allocation.module) if allocation.kind in ("parameters", "buffers") else None

    def take_label(self, label: tuple[Any, str]) -> None:
        info_of(self).allocation.kind, info_of(self).allocation.module = label

    # These read memory without going through the dispatcher.

    def _real(self) -> torch.Tensor:
        tracer = info_of(self).tracer
        return tracer.read(self) if tracer.active else _after_trace(self)

    def tolist(self) -> Any:
        return self._real().tolist()

    def _as_number(self, convert: Callable[[torch.Tensor], Any]) -> Any:
        if not python_dispatch_is_off():
            return convert(self)
        real = self._real()
        with without_dispatch():
            return convert(real)

    def __index__(self) -> int:
        return self._as_number(torch.Tensor.__index__)

    def __float__(self) -> float:
        return self._as_number(torch.Tensor.__float__)

    def __bool__(self) -> bool:
        return self._as_number(torch.Tensor.__bool__)

    def numpy(self, *, force: bool = False) -> Any:
        real = self._real()
        with without_dispatch():
            return real.numpy(force=True).copy()  # it may be the user's own batch

    def data_ptr(self) -> Any:
        return Address.within(info_of(self), int(self.storage_offset()) * self.element_size())

    const_data_ptr = data_ptr

    def __format__(self, spec: str) -> str:
        """A number may go into a key, which must be right, or into a log, which must not fail."""
        if self.dim() == 0 and (self.is_floating_point() or value_of(self) is not None):
            return format(self.item(), spec)
        return repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShapeTensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


def _after_trace(tensor: ShapeTensor) -> torch.Tensor:
    value = value_of(tensor)
    try:
        found = None if value is None else evaluate(value)
    except UnknownValueError:
        found = None
    if found is None or found[1]:
        raise CkconfError(
            f"A tensor without data, made in '{info_of(tensor).allocation.module}' during ckconf.estimate, "
            "was kept outside the model (in a cached function or a library's global) and is now being used. "
            "Clear that cache after estimating."
        )
    return found[0].to(tensor.device)
