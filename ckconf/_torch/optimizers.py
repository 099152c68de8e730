"""Following optimizers that ckconf has not been given, and DDP's hold on trained parameters."""

import gc
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ckconf._torch.missing import OPTIMIZERS, needed_for
from ckconf._torch.tensors import gradient_of, hidden_from_modes, is_fake, tensors_sharing


@needed_for(OPTIMIZERS)
def hooks_after_accumulation(tensor: Tensor) -> dict[Any, Any]:
    return tensor._post_accumulate_grad_hooks or {}


@needed_for(OPTIMIZERS)
def has_hooks_before_accumulation(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


@needed_for(OPTIMIZERS)
def has_other_holders(gradient: Tensor) -> bool:
    """Whether anything but its parameter and its Python object has it or its memory, as a collective may."""
    return gradient._use_count() > 2 or tensors_sharing(gradient.untyped_storage()) > 1


@cache
@needed_for(OPTIMIZERS)
def step_code() -> CodeType:
    """Of the function that torch puts around every optimizer's `step`, which calls the hooks."""
    return Optimizer.profile_hook_step(print).__code__


@needed_for(OPTIMIZERS)
def after_loading_state(callback: Callable[[Tensor, Tensor], None]) -> None:
    """Show it each parameter and tensor, as `load_state_dict` puts the tensor on the parameter's device.

    The public hooks are an instance's, and run when all of the state is there already.
    """
    cast = Optimizer._process_value_according_to_param_policy

    def cast_and_show(param: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        callback(param, value := cast(param, *args, **kwargs))
        return value

    Optimizer._process_value_according_to_param_policy = staticmethod(cast_and_show)  # type: ignore[method-assign,assignment]


@needed_for(OPTIMIZERS)
def is_held_by_autograd(tensor: Tensor) -> bool:
    """Whether a graph, a view or DDP's reducer may refer to a tensor that is trained, or was until lately."""
    if tensor._use_count() == 1 or tensor.requires_grad:
        return tensor._use_count() > 1
    if is_fake(tensor) or tensor.is_inference() or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    with hidden_from_modes(), thawed([tensor]):
        count = tensor._use_count()
        _edge = get_gradient_edge(tensor)  # a node that is made only now takes another reference
        return tensor._use_count() == count


@contextmanager
def thawed(tensors: Iterable[Tensor]) -> Iterator[None]:
    frozen = [each for each in tensors if not each.requires_grad]
    try:
        with torch.inference_mode(False):
            for each in frozen:
                each.requires_grad_(True)
            yield
    finally:
        for each in frozen:
            each.requires_grad_(False)


@needed_for(OPTIMIZERS)
def owners_of_gradients(tensors: Collection[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each leaf whose `grad` is one of these, with it. The search is spared if nothing else holds them."""
    views = Counter(id(each._base) for each in tensors)
    plain = (each for each in tensors if not isinstance(each, torch.nn.Parameter))
    if not (held := {id(each) for each in plain if each._use_count() > 1 + views[id(each)]}):
        return []
    found = [each for each in gc.get_objects() if issubclass(type(each), Tensor) and not is_fake(each)]
    with hidden_from_modes():
        return [(each, each.grad) for each in found if id(gradient_of(each)) in held]


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@needed_for(OPTIMIZERS)
def renew_reducers(parameters: Collection[Tensor]) -> None:
    """After `become`, a reducer would wait for the gradients of the tensors that these were.

    Nothing leads from a model to the DDP around it. No rank waits for another here.
    """
    if not (parameters and has_ranks()):
        return
    changed = set(map(id, parameters))
    found: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    for ddp in found:
        if "reducer" not in vars(ddp) or changed.isdisjoint(map(id, ddp.module.parameters())):
            continue
        # Some that it averages may be frozen for now.
        with thawed(p for p in ddp.module.parameters() if id(p) in changed or is_held_by_autograd(p)):
            ddp._remove_autograd_hooks()
            ddp.reducer = ddp.logger = None  # so that the old buckets go before the new ones come
            trained, are_sparse = ddp._build_params_for_reducer()
            names = ddp._build_debug_param_to_name_mapping(trained)
            ddp._ddp_init_helper(trained, are_sparse, names, ddp.static_graph)
        ddp._has_rebuilt_buckets = False
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        if getattr(ddp, "_require_manual_backward_finalization", False):
            ddp.require_manual_backward_finalization = True
        hooks, ddp._comm_hooks = ddp._comm_hooks, []
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)
