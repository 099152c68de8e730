"""The check for a run that leaves no graph: the torch functions that it calls, with their numbers.

Under `full` the first run's graph has each op and scalar, so only tensors can differ. Under `reentrant` and
in tiles the graph is the replay's, and a scale or a branch can change the gradient and no tensor.
"""

import re
from collections.abc import Hashable, Mapping
from functools import cache
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import tree_leaves

# These compute nothing, and their arguments, or whether they are called, follow from sizes and strides.
_UNRECORDED = re.compile(
    r"__get__|(view|reshape|expand|type)(_as)?|(un)?(flatten|squeeze)|repeat|narrow|contiguous|clone|to"
    r"|detach\.default|requires_grad_|(new_)?(empty.*|zeros|ones)"
)
_CONSTANTS = (int, float, str, Number)  # the last, which covers NumPy's, is slow to test
_FROM_NUMBERS = ("tensor", "new", "new_tensor", "as_tensor", "asarray")
is_unrecorded = cache(_UNRECORDED.fullmatch)


class Transcript(TorchFunctionMode):
    """`weights` has a label for each of the module's tensors, by its id."""

    def __init__(self, weights: Mapping[int, Hashable]) -> None:
        super().__init__()
        self.entries: list[Hashable] = []
        self.is_whole = True  # false if a region inside has acted, which calls functions of its own
        self._weights = weights

    @never_traced
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not is_dynamo_compiling():
            self.note(function, args, kwargs or {}, result)
        return result

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, Tensor) and not is_unrecorded(name := getattr(function, "__name__", "")):
            operands = [*args, *kwargs.values()]
            if name in _FROM_NUMBERS:
                operands += [repr(each) for each in operands if isinstance(each, list | tuple | np.ndarray)]
            elif name == "__getitem__" and isinstance(args[1], tuple | list):
                operands += [each for each in tree_leaves(args[1]) if isinstance(each, int)]
            self.entries.append((name, *map(self.label, operands)))

    def label(self, operand: Any) -> Hashable:
        if isinstance(operand, Tensor):
            return self._weights.get(id(operand))
        return repr(operand) if isinstance(operand, _CONSTANTS) else None  # as text, NaN equals itself
