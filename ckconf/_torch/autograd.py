"""Autograd's hooks, nodes and running backward."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.missing import POLICIES, REENTRANT, explained, needed_for, private_or


@needed_for(POLICIES)
def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pack and unpack hooks, so that a region's inputs can be handed to them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def in_torchs_checkpoint() -> bool:
    """Whether the innermost hooks are those of `torch.utils.checkpoint`, in either of its runs."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


_dispatch_modes = private_or("torch.utils._python_dispatch._get_current_dispatch_mode_stack", list)


def in_torchs_selective_checkpoint() -> bool:
    """In either of its runs. It pairs their ops by number, so both must have just the same ones."""
    return any(
        kind.__module__ == "torch.utils.checkpoint"
        for mode in _dispatch_modes()
        for kind in type(mode).__mro__
    )


@contextmanager
@needed_for(POLICIES)
def outside_innermost_hooks() -> Iterator[None]:
    hooks: Any = saved_tensor_hooks()
    torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@needed_for(POLICIES)
def inside_function_transform() -> bool:
    """Whether torch.func is tracing, which rules out saved-tensor hooks, or tensors may carry tangents."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


_KeySet = private_or("torch._C.DispatchKeySet", None)
_batched_key = private_or("torch._C._dispatch_key_parse", lambda name: None)("VmapMode")
_BATCHED_BACKWARD = None if _KeySet is None or _batched_key is None else _KeySet(_batched_key)
_exclude = (
    nullcontext if _BATCHED_BACKWARD is None else private_or("torch._C._ExcludeDispatchKeyGuard", nullcontext)
)


def outside_batched_backward() -> AbstractContextManager[Any]:
    """`is_grads_batched` forbids random ops, though a recomputation has nothing batched in it."""
    return _exclude(_BATCHED_BACKWARD)


@needed_for(POLICIES)
def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@needed_for(POLICIES)
def graph_is_retained() -> bool:
    """Whether what this backward unpacks may be asked for again. True outside backward."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@needed_for(POLICIES)
def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@needed_for(REENTRANT)
def backward_reaches_all_leaves() -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def gradient_hooks_of(tensor: Tensor) -> list[dict[Any, Any]]:
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def hooks_of_node(node: torch.autograd.graph.Node) -> list[Any]:
    """Python hooks, as DeepSpeed puts on a parameter's accumulator. Only a handle leads to their table."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        tables = [after.hooks_dict_ref() or {}, before.hooks_dict_ref() or {}]
    return [hook for table in tables for hook in table.values()]


def any_has_gradient_hooks(tensors: list[Tensor]) -> bool:
    return any(map(_hooks_before, tensors)) or any(map(_hooks_after, tensors))


_hooks_before, _hooks_after = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


@needed_for(POLICIES)
def next_node_number() -> int:
    """Autograd numbers its nodes as it makes them, which tells one op from the next."""
    return torch.autograd._get_sequence_nr()


def function_class_of(node: Any) -> type:
    """The custom Function that made a node."""
    return node._forward_cls  # type: ignore[no-any-return]


def output_layouts_of(node: Any) -> list[tuple[Any, torch.dtype, torch.device]]:
    """The shape, dtype and device of each gradient that a node takes."""
    return [(each.shape, each.dtype, each.device) for each in node._input_metadata]


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def is_result_of_latest_kernel(tensor: Tensor) -> bool:
    """In a pack hook: whether one of torch's own ops is saving its result, rather than an argument."""
    node = tensor.grad_fn
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return node_number(node) + 1 == next_node_number()


def nodes_since(number: int, results: Iterable[torch.Tensor]) -> list[Any]:
    """The nodes behind `results` that were made from that number on, in the order of their making."""
    found: set[Any] = set()
    pending: list[Any] = [each.grad_fn for each in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and node.next_functions and node._sequence_nr() >= number:
            found.add(node)
            pending += (following for following, _ in node.next_functions)
    return sorted(found, key=lambda node: node._sequence_nr())


@cache
@explained(POLICIES)
def hand_back_originals(original_of: Callable[[Any], Tensor | None]) -> None:
    """Have `ctx.saved_tensors` give `original_of` what a hook has packed, unless that is None.

    Under hooks autograd gives a new tensor on the same memory, without the `grad` and the attributes.
    """
    context: Any = torch.autograd.function.BackwardCFunction
    unpacked, packed = context.saved_tensors, context._raw_saved_tensors

    def saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
        originals = [raw and raw.unpack_hook and original_of(raw.data) for raw in packed.__get__(ctx)]
        tensors: tuple[Tensor | None, ...] = unpacked.__get__(ctx)
        if all(each is None for each in originals):
            return tensors
        return tuple(new if old is None else old for new, old in zip(tensors, originals, strict=True))

    context.saved_tensors = property(saved_tensors)
