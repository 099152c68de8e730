"""Lets go of a tensor attribute that forward replaces without reading, as pruning's hook does a weight.

Once forward has been seen to replace one, each call finds a `_ReadDetector` in its place.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.ops import tree_leaves, tree_with_leaves
from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.region import Region
from ckconf.runtime.replay.guard import Guard
from ckconf.runtime.replay.probe import SMALL_BYTES
from ckconf.runtime.tensors import is_parameter_itself, is_strided

_METADATA = {
    Tensor.dim,
    Tensor.size,
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "ndim", "requires_grad", "shape")),
}


class _ReadDetector(Tensor):
    """Acts as `original`, and notes whether its values were used."""

    original: Tensor
    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves(arguments := (args, kwargs or {}))
        for place, leaf in enumerate(leaves):
            if type(leaf) is cls:
                leaf.was_read |= func not in _METADATA
                leaves[place] = leaf.original
        args, kwargs = tree_with_leaves(arguments, iter(leaves))
        return func(*args, **kwargs)


def is_worth_dropping(tensor: Tensor) -> bool:
    """Whether a tensor attribute is large, and is no weight."""
    is_weight = is_parameter_itself(tensor) or (tensor.is_leaf and tensor.requires_grad)
    return is_strided(tensor) and tensor.nbytes > SMALL_BYTES and not is_weight


class TensorAttribute:
    """One large tensor that a module holds as a plain attribute, for the length of a first run."""

    def __init__(self, module: nn.Module, name: str, tensor: Tensor, guard: Guard) -> None:
        self.guard = guard
        self._attributes, self._name, self._tensor = vars(module), name, tensor
        self._detector: _ReadDetector | None = None

    def detect_reads(self) -> None:
        tensor = self._tensor
        with hidden_from_modes():  # a view, so that a custom Function's gradient still reaches the tensor
            self._detector = (tensor if type(tensor) is Tensor else torch.empty(0)).as_subclass(_ReadDetector)
        self._detector.original = tensor
        self._attributes[self._name] = self._detector

    def put_back(self) -> None:
        if self._detector is not None and self._attributes.get(self._name) is self._detector:
            self._attributes[self._name] = self._tensor

    def is_unneeded(self, region: Region) -> bool:
        """Call after `put_back`. The region learns which attributes are worth a detector."""
        path, is_replaced = self.guard.path, self._attributes.get(self._name) is not self._tensor
        if self._detector is None:
            if is_replaced and path not in region.habits.replaced:
                region.habits.replaced[path] = region.habits.will_adapt = True
            return False
        region.habits.replaced[path] = not self._detector.was_read
        return is_replaced and not self._detector.was_read
