"""Jagged tensors. Torch tells one ragged dimension from another by which tensor object has its offsets."""

import sys
from typing import Any

from torch import Tensor

from ckconf._torch.missing import JAGGED, explained


def _registry() -> Any:
    return getattr(sys.modules.get("torch.nested._internal.nested_tensor"), "_tensor_symint_registry", None)


def ragged_dimension_of(offsets: Tensor) -> Any:
    """The size of the jagged tensors that were made with these offsets or lengths, if any were."""
    registry = _registry()
    return registry.get(offsets) if registry else None


def set_ragged_dimension(offsets: Tensor, dimension: Any) -> None:
    _registry()[offsets] = dimension


class Raggedness:
    """All that makes up a jagged tensor, but for its values."""

    @explained(JAGGED)
    def __init__(self, tensor: Any) -> None:
        names, self._context = tensor.__tensor_flatten__()
        self._parts = {name: getattr(tensor, name) for name in names if name != "_values"}

    @explained(JAGGED)
    def over(self, tensor: Any) -> Tensor:
        """The values of `tensor`, with this ragged dimension."""
        context = {**self._context, "requires_grad": False}
        return type(tensor).__tensor_unflatten__(
            {**self._parts, "_values": tensor._values}, context, None, None
        )
