"""Lets real steps run, and then puts back all that they have changed."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ckconf._torch.autograd import gradient_hooks_of
from ckconf._torch.estimating import versions_kept
from ckconf._torch.sharding import fsdp_at_rest, reducers_kept_in_step, reshard
from ckconf.memory.draws import random_state_kept
from ckconf.memory.settings import settings_kept
from ckconf.memory.stacks import check_restorable
from ckconf.memory.state import Holdings, dense_parts, is_freed
from ckconf.memory.tracing.copier import Copier, is_table
from ckconf.runtime.replay.containers import ATTRIBUTES, CONTAINERS, Contents, parts_of

_LARGEST_ARRAY_BYTES = 2**30  # a larger one is taken for a data set


@contextmanager
def preserved(model: nn.Module, step: Any = None) -> Iterator[None]:
    """Puts back weights, gradients, their hooks, buffers, attributes, variables, settings and random state.

    That is of the model, and of all that a trace would copy from it and from `step`, which may also be only a
    batch. Gradients are `None` on entry. The copies wait in host memory.
    """
    objects, variables = Copier.reached_from((model, step))
    modules = Holdings(model, step, *objects).modules
    check_restorable(each for each in modules if "training" in vars(each))  # one may be half built
    with fsdp_at_rest(modules), ExitStack() as stack:
        for each in objects:
            _keep_data(stack, each)
        stack.enter_context(_put_back(Holdings(model, step, *objects), modules))
        for variable in variables:
            stack.callback(variable.bind, variable.value)
        stack.enter_context(settings_kept())
        yield


def _keep_data(stack: ExitStack, value: Any) -> None:
    """For what `Holdings` passes over: large arrays and containers, tables, and places in sequences."""
    kind = type(value)
    if kind is np.ndarray:
        if value.flags.writeable and Holdings.largest_array_bytes < value.nbytes <= _LARGEST_ARRAY_BYTES:
            stack.callback(np.copyto, value, value.copy())
    elif issubclass(kind, CONTAINERS):
        if len(value) > Holdings.most_items:
            stack.callback(
                Contents(cells=[(value, part, part.read(value)) for part in parts_of(kind)]).put_back
            )
    elif is_table(kind) and ATTRIBUTES in parts_of(kind):
        stack.callback(ATTRIBUTES.write, value, vars(copy.copy(value)))
    elif kind in (type(iter([])), type(iter(()))) and len(state := value.__reduce__()) > 2:
        stack.callback(value.__setstate__, state[2])


@contextmanager
def _put_back(holdings: Holdings, modules: list[nn.Module]) -> Iterator[None]:
    leaves = [(tensor, tensor.grad) for tensor in holdings.tensors if tensor.is_leaf]
    flags = [(leaf, leaf.requires_grad) for leaf, _ in leaves]
    hooks = [(table, dict(table)) for leaf, _ in leaves for table in gradient_hooks_of(leaf)]
    # An expanded tensor cannot be written to, by the step or by us.
    writable = [
        part
        for part in dense_parts([*holdings.tensors, *_gradients_in_buckets(modules)])
        if not (_is_expanded(part) or part.is_meta or is_freed(part))
    ]
    values = [
        (part, part.data, part.detach().to("cpu", copy=True), part.untyped_storage().nbytes())
        for part in writable
    ]
    try:
        for leaf, _ in leaves:
            leaf.grad = None
        with random_state_kept(holdings), versions_kept(holdings.tensors):
            yield
    finally:
        reshard(modules)
        with reducers_kept_in_step(modules):
            holdings.put_back()
        for tensor, data, value, nbytes in values:
            if is_freed(data):
                data.untyped_storage().resize_(nbytes)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data if _is_unchanged_mapping(data, value) else data.copy_(value)
        for leaf, grad in leaves:
            leaf.grad = grad
        for leaf, requires_grad in flags:
            if leaf.is_leaf and leaf.requires_grad != requires_grad:
                leaf.requires_grad = requires_grad
            for table in gradient_hooks_of(leaf):
                table.clear()
        for table, earlier in hooks:
            table.update(earlier)


def _gradients_in_buckets(modules: list[nn.Module]) -> list[torch.Tensor]:
    """A step writes over those that are views of DDP's buckets."""
    replicas = [each for each in modules if isinstance(each, nn.parallel.DistributedDataParallel)]
    weights = (weight for each in replicas if each.gradient_as_bucket_view for weight in each.parameters())
    return [weight.grad for weight in weights if weight.grad is not None]


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_unchanged_mapping(data: torch.Tensor, value: torch.Tensor) -> bool:
    """Memory that is not torch's own may be a data set's file, mapped for reading only."""
    if type(data) is not torch.Tensor or not data.is_cpu or data.untyped_storage().resizable():
        return False
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (data, value)))
