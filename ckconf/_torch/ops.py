"""Op schemas, dispatch modes and nested values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload  # the type of what a dispatch mode is handed
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # the way to see every op
from torch.utils._pytree import tree_flatten as tree_flatten  # knows ModelOutput and other registered types
from torch.utils._pytree import tree_unflatten as tree_unflatten


# Unlike `tree_flatten`, these two leave nothing for the cycle collector.
def tree_leaves(tree: Any) -> list[Any]:
    return list(_pytree.tree_iter(tree))


def tree_with_leaves(tree: Any, leaves: Iterator[Any]) -> Any:
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(tree))
    if node is None:
        return next(leaves)
    children, context = node.flatten_fn(tree)
    return node.unflatten_fn([tree_with_leaves(child, leaves) for child in children], context)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """An op's name, and which arguments it writes to."""
    return op._schema


def entry_point_of(op: Any) -> Callable[..., Any]:
    """What calling the op calls, less one Python frame."""
    return op._op if type(op) is OpOverload else op


_VIEW_TRACKING = torch._C.DispatchKey.ADInplaceOrView
without_autocast: Callable[[], Any] = torch._C._DisableAutocast  # for every device at once
is_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction


def function_modes_may_change_ops() -> bool:
    """Whether any function mode is on but that of `torch.device`, which only fills in factories' `device`."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(type(mode) is not DeviceContext for mode in modes)


def sharing_versions() -> AbstractContextManager[Any]:
    """Inside a dispatch mode, `detach` otherwise gives its result a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(_VIEW_TRACKING, False)


class LeanDispatchMode(TorchDispatchMode):
    """Without the wrapper that hides each op from the compiler. Where that may run, use `never_traced`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
