"""Versions, storages, copy-on-write, and hiding work from modes."""

from contextlib import AbstractContextManager, nullcontext, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.missing import ESTIMATES, POLICIES, needed_for, private

_FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor", ESTIMATES)
_in_kernel = private("torch._subclasses.fake_tensor.in_kernel_invocation_manager", "offloading fake tensors")


def is_fake(tensor: Tensor | type) -> bool:
    """Whether a tensor, or a tensor class, stands in for a real one: torch's kind, or the estimator's."""
    kind = tensor if isinstance(tensor, type) else type(tensor)
    return issubclass(kind, _FakeTensor) or getattr(kind, "is_shape_tensor", False)


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, was changed in place."""
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor
        return 0


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version_of, tensors))


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, else itself."""
    base = tensor._base
    return tensor if base is None else base


@needed_for(POLICIES)
def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


@needed_for(POLICIES)
def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in the storage, counting those that only C++ holds."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # type: ignore[attr-defined]


CONJUGATE = private("torch.ops.aten._conj.default", ESTIMATES)  # a view, which only flips a bit


@needed_for("estimates with complex tensors")
def mark_conjugated(tensor: Tensor) -> None:
    torch._C._set_conj(tensor, True)


@needed_for(POLICIES)
def has_storage(tensor: Tensor) -> bool:
    """False for `vmap`'s wrappers and autograd's symbolic zeros, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


storage_address_of = private("torch._C._data_address", POLICIES)


@needed_for(POLICIES)
def address_of(tensor: Tensor) -> int:
    """`data_ptr`, without asking to write: that would duplicate a copy-on-write tensor."""
    storage_address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return storage_address + tensor.storage_offset() * tensor.element_size()


def gradient_of(tensor: Tensor) -> Tensor | None:
    """A leaf's. Asking raises for a view whose history a write to its base has made void, as FSDP1's are."""
    with suppress(RuntimeError):
        return tensor.grad if tensor.is_leaf else None
    return None


def past_fake_tensor_cache(tensor: Tensor) -> AbstractContextManager[Any]:
    """For `set_`: FakeTensorMode would keep the storage alive for good, as part of a cache key."""
    return _in_kernel(tensor.fake_mode) if isinstance(tensor, _FakeTensor) else nullcontext()


@needed_for(POLICIES)
def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written to."""
    return torch._lazy_clone(tensor)


def end_copy_on_write(storage: torch.UntypedStorage) -> None:
    """Call once the copies are gone. A storage that is resized while still marked is broken for good."""
    with suppress(RuntimeError):  # as this one is, then
        storage.data_ptr()


@needed_for(POLICIES)
def share_memory_still(tensor: Tensor, lazy_copy: Tensor) -> bool:
    """Whether nothing has asked to write to `tensor` since `copy_on_write`; `data_ptr` would ask."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(lazy_copy))


_dispatch_modes = private("torch._C._len_torch_dispatch_stack", POLICIES)
_function_modes = private("torch._C._len_torch_function_stack", POLICIES)


def any_mode_is_on() -> bool:
    return bool(_dispatch_modes() or _function_modes())


@needed_for(POLICIES)
def detach_unseen(tensor: Tensor) -> Tensor:
    """`detach` under `hidden_from_modes`, which takes longer than the op and is seldom needed."""
    if _function_modes():
        with hidden_from_modes():
            return tensor.detach()
    if _dispatch_modes():
        with torch._C._DisableTorchDispatch():
            return tensor.detach()
    return tensor.detach()


class hidden_from_modes:
    """Keeps ckconf's own bookkeeping on real tensors out of op counters and tapes."""

    __slots__ = ("_dispatch", "_function")

    @needed_for(POLICIES)
    def __enter__(self) -> None:
        self._dispatch, self._function = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._function.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._function.__exit__(*exception)
        self._dispatch.__exit__(*exception)
