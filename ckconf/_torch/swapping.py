"""Giving a tensor another class and other memory while it stays the same object."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch

from ckconf._torch.compiler import never_traced
from ckconf._torch.missing import WEIGHTS, needed_for, private
from ckconf._torch.ops import sharing_versions

# The same memory under another class. That class's `__torch_dispatch__` is obeyed, as `as_subclass` is not.
make_subclass = private("torch.Tensor._make_subclass", WEIGHTS)
negated_view = private("torch._neg_view", WEIGHTS)
PARAMETER_MARK = "_is_param"  # the attribute for which `isinstance` takes a subclass for a `Parameter`


@needed_for(WEIGHTS)
def become(tensor: Any, other: Any) -> None:
    """`tensor` takes the memory and class of `other`, and keeps its attributes, version, gradient and hooks.

    `torch.utils.swap_tensors` refuses a tensor that has a weak reference or a view. A graph or a view that
    was made earlier goes on with the old memory, and its gradient is passed on to `tensor`.
    """
    kind, gradient, hooks = (
        type(other),
        tensor.grad,
        (tensor._backward_hooks, tensor._post_accumulate_grad_hooks),
    )
    other.requires_grad_(tensor.requires_grad)
    if tensor.is_leaf and tensor.grad_dtype != tensor.dtype:
        other.grad_dtype = tensor.grad_dtype
    if not (tensor.is_inference() or other.is_inference()):
        torch._C._autograd._unsafe_set_version_counter((other,), (tensor._version,))
    target = other._cdata
    try:
        torch._C._swap_tensor_impl(tensor, other)
    finally:  # an interrupt must not part the class from the memory
        if tensor._cdata == target:
            other.__class__, tensor.__class__ = type(tensor), kind
    tensor.grad = gradient
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if table is not None:
            setattr(tensor, name, table)
    if other.requires_grad and other.is_leaf and other._use_count() > 1:
        other.grad, other._backward_hooks = None, {}
        other._post_accumulate_grad_hooks = {0: partial(_pass_gradient_on, tensor)}


class _Data:
    """`Tensor.data`. On the class it reads as torch's own, which function modes compare with."""

    def __init__(self, special: type, assign: Callable[[Any, Any], None]) -> None:
        self._own: Any = torch.Tensor.data
        self._special, self._assign = special, assign

    @never_traced
    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return self._own.__get__(tensor, owner)

    @never_traced
    def __set__(self, tensor: Any, value: Any) -> None:
        (self._assign if isinstance(value, self._special) else self._own.__set__)(tensor, value)


@needed_for(WEIGHTS)
def intercept_sharing(special: type, assign: Callable[[Any, Any], None], make: Callable[..., Any]) -> None:
    """From now on, hand over the two calls that take a `special` tensor's storage without asking its class.

    They are `other.data = tensor`, and the making of a subclass of `Parameter`.
    """
    if "data" in vars(torch.Tensor):
        return
    original = torch.Tensor._make_subclass

    @never_traced
    def making(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = (
            isinstance(data, special) and torch.nn.Parameter in cls.__mro__ and not issubclass(cls, special)
        )
        return (make if is_ours else original)(cls, data, *args, **kwargs)

    making.__wrapped__ = original  # type: ignore[attr-defined]  # the compiler checks its signature on import
    torch.Tensor.data = _Data(special, assign)  # type: ignore[assignment]
    torch.Tensor._make_subclass = staticmethod(making)  # type: ignore[method-assign,assignment]


def _pass_gradient_on(tensor: Any, earlier: Any) -> None:
    gradient, earlier.grad = earlier.grad, None
    if gradient is not None and tensor.requires_grad:
        tensor.backward(gradient, create_graph=torch.is_grad_enabled())


@cache
@needed_for(WEIGHTS)
def may_decompose(op: Any) -> bool:
    """In inference mode an op such as `reshape` arrives whole, and only its parts say whether it copies."""
    return bool(op._can_decompose())


@needed_for(WEIGHTS)
def decomposed_view(op: Any, args: Any, kwargs: Any) -> Any:
    """The op's parts tie the view to its base's version, unless the op will do so itself, as `chunk` does."""
    ties_itself = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")
    with nullcontext() if ties_itself else sharing_versions():
        return op.decompose(*args, **kwargs)


@needed_for(WEIGHTS)
def wait_for_collective(work: Any) -> None:
    """`work` is the handle that a c10d op returns."""
    if (unboxed := torch._C._distributed_c10d.Work.unbox(work)) is not None:
        unboxed.wait()
