"""Private torch APIs that offloading needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager


def has_storage(tensor: Tensor) -> bool:
    """False for `vmap`'s wrappers and autograd's symbolic zeros, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def address_of(tensor: Tensor) -> int:
    """`data_ptr`, without asking to write: that would duplicate a copy-on-write tensor."""
    storage_address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return storage_address + tensor.storage_offset() * tensor.element_size()


def past_fake_tensor_cache(tensor: Tensor) -> AbstractContextManager[Any]:
    """For `set_`: FakeTensorMode would keep the storage alive for good, as part of a cache key."""
    return in_kernel_invocation_manager(tensor.fake_mode) if isinstance(tensor, FakeTensor) else nullcontext()
