"""Finding what a model or a batch holds, and putting it all back after a trial step."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ckconf._torch_memory import inner_tensors

# A model may point at its trainer, and that at everything. These bounds stop the walk short of it, and
# still reach a cache's layers or a quantized weight's scales.
_OBJECT_DEPTH = 2
_LARGEST_CONTAINER = 100_000
_NOT_MODEL_STATE = (
    "ckconf.runtime",
    "ckconf.transform",
    "logging",
    "queue",
    "threading",
    "torch.distributed",
)


class Holdings:
    """The tensors, generators and containers that can be reached from some roots, as they stand now."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.generators: list[torch.Generator] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        seen: set[int] = set()
        pending = deque((root, 0) for root in roots)
        while pending:
            value, depth = pending.popleft()
            if id(value) not in seen and not isinstance(value, str | int | float | None):
                seen.add(id(value))
                pending.extend(self._visit(value, depth))

    def _visit(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(value, nn.Module):
            return [(vars(value), 0)]
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return [] if inner_tensors(value) else [(item, depth) for item in vars(value).values()]
        if isinstance(value, torch.Generator):
            self.generators.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            if len(value) <= _LARGEST_CONTAINER:
                if not isinstance(value, tuple):
                    self._contents.append((value, _items(value)))
                return [(item, depth) for item in (value.values() if isinstance(value, dict) else value)]
        elif depth < _OBJECT_DEPTH and _is_plain_object(value):
            return [(vars(value), depth + 1)]
        return []

    def replace(self, substitute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Swaps every tensor that sits in a dict, a list or an attribute."""
        for container, items in self._contents:
            if isinstance(container, dict | list):
                keys = items[::2] if isinstance(container, dict) else range(len(items))
                values = items[1::2] if isinstance(container, dict) else items
                for key, value in zip(keys, values, strict=True):
                    if isinstance(value, torch.Tensor):
                        container[key] = substitute(value)

    def put_back(self) -> None:
        """Gives each container and object the members that it had. Tensors' values are not touched."""
        for container, items in self._contents:
            if list(map(id, _items(container))) == list(map(id, items)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    container[key] = value
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _is_plain_object(value: Any) -> bool:
    return (
        isinstance(getattr(value, "__dict__", None), dict)
        and not isinstance(value, type | ModuleType)
        and not type(value).__module__.startswith(_NOT_MODEL_STATE)
    )


def dense_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The plain strided tensors that hold the bytes: a DTensor's shard, a quantized weight's parts."""
    for tensor in tensors:
        if parts := inner_tensors(tensor):
            yield from dense_parts(parts.values())
        elif tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            yield tensor


def storage_bytes_in_use(tensors: Iterable[torch.Tensor]) -> dict[torch.UntypedStorage, int]:
    """How much of each storage the tensors cover, so that a slice of a data set doesn't count as all of it."""
    used: dict[torch.UntypedStorage, int] = {}
    for part in dense_parts(tensors):
        storage = part.untyped_storage()
        used[storage] = min(used.get(storage, 0) + part.numel() * part.element_size(), storage.nbytes())
    return used


def clear_gradients(model: nn.Module, batch: Any) -> None:
    for tensor in Holdings(model, batch).tensors:
        if tensor.is_leaf:
            tensor.grad = None


@contextmanager
def random_state_kept(generators: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Puts back torch's, Python's and NumPy's random state, and that of `generators`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in generators]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


@contextmanager
def preserved(model: nn.Module, batch: Any = None) -> Iterator[None]:
    """Lets real steps run, then puts back weights, gradients, buffers, attributes, batch and random state.

    Gradients are `None` on entry. The copies wait in host memory.
    """
    holdings = Holdings(model, batch)
    leaves = [(tensor, tensor.grad) for tensor in holdings.tensors if tensor.is_leaf]
    # An expanded tensor cannot be written to, by the step or by us.
    writable = [part for part in dense_parts(holdings.tensors) if not _is_expanded(part) and not part.is_meta]
    values = [(part, part.data, part.detach().to("cpu", copy=True)) for part in writable]
    try:
        clear_gradients(model, batch)
        with random_state_kept(holdings.generators):
            yield
    finally:
        holdings.put_back()
        for tensor, data, value in values:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data.copy_(value)
        for leaf, grad in leaves:
            leaf.grad = grad


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
