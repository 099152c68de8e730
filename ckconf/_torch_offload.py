"""Private torch APIs that offloading needs."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def is_fake(tensor: Tensor) -> bool:
    """Whether the tensor has a shape and a storage's identity, but no bytes."""
    return isinstance(tensor, FakeTensor) or getattr(tensor, "is_phantom", False)


def has_storage(tensor: Tensor) -> bool:
    """False for `vmap`'s wrappers and autograd's symbolic zeros, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def version(tensor: Tensor) -> int:
    """How often the tensor, or a view of it, has been changed in place."""
    return tensor._version


def autograd_op_count() -> int:
    """A number that changes when autograd starts to record another op on this thread."""
    return torch.autograd._get_sequence_nr()
