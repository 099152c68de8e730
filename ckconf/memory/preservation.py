"""Lets real steps run, and then puts back all that they have changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ckconf._torch.estimating import versions_kept
from ckconf.memory.draws import random_state_kept
from ckconf.memory.state import Holdings, dense_parts
from ckconf.memory.tracing.copier import Copier


@contextmanager
def preserved(model: nn.Module, step: Any = None) -> Iterator[None]:
    """Puts back weights, gradients, buffers, attributes, variables and random state.

    That is of the model, and of all that a trace would copy from it and from `step`, which may also be only a
    batch. Gradients are `None` on entry. The copies wait in host memory.
    """
    objects, variables = Copier.reached_from((model, step))
    holdings = Holdings(model, step, *objects)
    leaves = [(tensor, tensor.grad) for tensor in holdings.tensors if tensor.is_leaf]
    # An expanded tensor cannot be written to, by the step or by us.
    writable = [part for part in dense_parts(holdings.tensors) if not _is_expanded(part) and not part.is_meta]
    values = [(part, part.data, part.detach().to("cpu", copy=True)) for part in writable]
    try:
        for leaf, _ in leaves:
            leaf.grad = None
        with ExitStack() as stack, random_state_kept(holdings), versions_kept(holdings.tensors):
            for variable in variables:
                stack.callback(variable.bind, variable.value)
            yield
    finally:
        holdings.put_back()
        for tensor, data, value in values:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data if _is_unchanged_mapping(data, value) else data.copy_(value)
        for leaf, grad in leaves:
            leaf.grad = grad


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _is_unchanged_mapping(data: torch.Tensor, value: torch.Tensor) -> bool:
    """Memory that is not torch's own may be a data set's file, mapped for reading only."""
    if type(data) is not torch.Tensor or not data.is_cpu or data.untyped_storage().resizable():
        return False
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (data, value)))
