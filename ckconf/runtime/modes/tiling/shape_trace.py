"""The ops that a module would run on any number of rows, found without memory or arithmetic.

It shows a branch on the length, which a few real rows cannot.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import LeanDispatchMode
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.graph.ops import facts_of
from ckconf.runtime.modes.tiling.call import ModuleCall
from ckconf.runtime.modes.tiling.row_tracker import step_of


class _Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _described(value: Any, dtype: torch.dtype | None = None) -> Any:
    if isinstance(value, Tensor):
        return _Meta(
            value.shape, value.stride(), dtype if dtype and value.is_floating_point() else value.dtype
        )
    if isinstance(value, list | tuple):
        return tuple(_described(item, dtype) for item in value)
    return torch.device("meta") if isinstance(value, torch.device) else value


def _made(value: Any) -> Any:
    if isinstance(value, _Meta):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return tuple(map(_made, value)) if isinstance(value, tuple) else value


@lru_cache(maxsize=1024)  # meta kernels are slow, and a model's layers are alike
def _result_of(op: Any, args: Any, kwargs: Any) -> Any:
    return _described(op(*_made(args), **dict(_made(kwargs))))


class _OnMeta(LeanDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Hashable] = []

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (step := step_of(op, args, kwargs)) is not None:
            self.steps.append(step)
        # Autocast passes meta tensors by, so a product's operands may disagree.
        dtype = args[0].dtype if facts_of(op).family == "matmul" else None
        return _made(_result_of(op, _described(args, dtype), _described(tuple(kwargs.items()))))


def steps_on(call: ModuleCall, inputs: Sequence[Tensor], leading: Sequence[int]) -> list[Hashable]:
    """The steps of the call on rows of that shape, as far as it gets on tensors without data."""
    with without_dispatch_modes(), torch.no_grad():
        blanks = [torch.empty(*leading, t.shape[-1], dtype=t.dtype, device="meta") for t in inputs]
        with _OnMeta() as mode:
            try:
                mode.steps.append(call.run(blanks, {}).shape[:-1] == tuple(leading))
            except Exception as error:
                mode.steps.append(type(error))
    return mode.steps
