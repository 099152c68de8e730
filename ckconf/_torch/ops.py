"""Op schemas, dispatch modes and nested values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from ckconf._torch.missing import ESTIMATES, POLICIES, SELECTIVE, needed_for, private, private_or

_DISPATCH = "estimates, and the policies that watch a module's ops"

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = type(torch.ops.aten.add.Tensor)  # what a dispatch mode is handed
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode", _DISPATCH)  # sees every op

_pytree = private("torch.utils._pytree", POLICIES)
# These know ModelOutput and other registered types.
tree_flatten = private("torch.utils._pytree.tree_flatten", POLICIES)
tree_unflatten = private("torch.utils._pytree.tree_unflatten", POLICIES)


class _Aten:
    """`torch.ops.aten` for tables of rules. An op that has gone is a key that matches nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, private(f"torch.ops.aten.{name}", ESTIMATES))


aten: Any = _Aten()


# Unlike `tree_flatten`, these two leave nothing for the cycle collector.
@needed_for(POLICIES)
def tree_leaves(tree: Any) -> list[Any]:
    return list(_pytree.tree_iter(tree))


@needed_for(POLICIES)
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


without_autocast: Callable[[], Any] = private("torch._C._DisableAutocast", POLICIES)  # on every device
is_autocast_on: Callable[[], bool] = private("torch._C._is_any_autocast_enabled", SELECTIVE)
without_function_modes: Callable[[], Any] = private("torch._C.DisableTorchFunction", POLICIES)
_DeviceContext = private_or("torch.utils._device.DeviceContext", None)


@needed_for(SELECTIVE)
def function_modes_may_change_ops() -> bool:
    """Whether any function mode is on but that of `torch.device`, which only fills in factories' `device`."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(type(mode) is not _DeviceContext for mode in modes)


@needed_for(SELECTIVE)
def sharing_versions() -> AbstractContextManager[Any]:
    """Inside a dispatch mode, `detach` otherwise gives its result a version counter of its own."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


class LeanDispatchMode(TorchDispatchMode):
    """Without the wrapper that hides each op from the compiler. Where that may run, use `never_traced`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@cache
@needed_for(POLICIES)
def has_autocast_kernel(op_name: str, device: str) -> bool:
    """If so, the op casts its arguments, and its own ops run with autocast off."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op_name, f"Autocast{device.upper()}"))
