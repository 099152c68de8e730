"""Finding what a model or a batch holds, and putting it all back after a trial step."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ckconf._torch.estimating import inner_tensors, versions_kept
from ckconf.devices import RandomState
from ckconf.runtime.state.randomness import GENERATORS, stream_of, torch_streams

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
_ATOMS = (str, int, float, bool, type(None))
_TABLES = (dict, OrderedDict, set)


class Holdings:
    """The tensors, generators and containers that can be reached from some roots, as they stand now."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.generators: list[RandomState] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._empty: list[Any] = []  # most are, since every module has a dozen tables of hooks
        self._attributes: list[tuple[Callable[[Any], None], Any]] = []  # in no dict, each with its setter
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        seen: set[int] = set()
        pending = deque([(roots, 0)])
        while pending:
            values, depth = pending.popleft()
            for value in values:
                if type(value) in _TABLES and not value:
                    self._empty.append(value)
                elif type(value) not in _ATOMS and id(value) not in seen:
                    seen.add(id(value))
                    pending.append(self._visit(value, depth))

    def _visit(self, value: Any, depth: int) -> tuple[Any, int]:
        """Notes the value, and gives those to visit next with their depth."""
        if isinstance(value, torch.jit.ScriptModule):  # its tensors are attributes of a C++ object
            own = dict(chain(value.named_parameters(recurse=False), value.named_buffers(recurse=False)))
            self._attributes += [(partial(setattr, value, name), tensor) for name, tensor in own.items()]
            return [vars(value), *own.values()], 0
        if isinstance(value, nn.Module):
            return [vars(value)], 0
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return () if inner_tensors(value) else vars(value).values(), depth
        if isinstance(value, GENERATORS):
            self.generators += filter(None, [stream_of(value)])
        elif isinstance(value, dict | list | set | deque | tuple):
            if len(value) <= _LARGEST_CONTAINER:
                if not isinstance(value, tuple):
                    self._contents.append((value, _items(value)))
                return list(value.values() if isinstance(value, dict) else value), depth
        elif type(value) is np.ndarray:
            if value.size <= _LARGEST_CONTAINER and value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif depth < _OBJECT_DEPTH and _is_plain_object(value):
            slots = {name: getattr(value, name) for name in _slots(type(value)) if hasattr(value, name)}
            self._attributes += [(partial(object.__setattr__, value, name), slots[name]) for name in slots]
            return [getattr(value, "__dict__", None), *slots.values()], depth + 1
        return (), depth

    def replace(self, substitute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Swaps every tensor that sits in a dict, a list or an attribute, or in a tuple there."""
        for assign, value in self._attributes:
            if (new := _substituted(value, substitute)) is not value:
                assign(new)
        for container, items in self._contents:
            if isinstance(container, dict | list):
                keys = items[::2] if isinstance(container, dict) else range(len(items))
                values = items[1::2] if isinstance(container, dict) else items
                for key, value in zip(keys, values, strict=True):
                    if (new := _substituted(value, substitute)) is not value:
                        container[key] = new

    def put_back(self) -> None:
        """Gives each container and object the members that it had. Tensors' values are not touched."""
        for assign, value in self._attributes:
            assign(value)
        for array, values in self._arrays:
            array[...] = values
        for container in self._empty:
            container.clear()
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


def _substituted(value: Any, substitute: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return substitute(value)
    if isinstance(value, tuple) and len(value) <= _LARGEST_CONTAINER:
        items = [_substituted(item, substitute) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)  # a named tuple has _make
    return value


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _is_plain_object(value: Any) -> bool:
    return not isinstance(value, type | ModuleType) and not type(value).__module__.startswith(
        _NOT_MODEL_STATE
    )


def _slots(kind: type) -> list[str]:
    slotted = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [
        name for members in slotted for name in members if isinstance(members[name], MemberDescriptorType)
    ]


def dense_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The plain strided tensors that hold the bytes: a DTensor's shard, a quantized weight's parts."""
    for tensor in tensors:
        if parts := inner_tensors(tensor):
            yield from dense_parts(parts.values())
        elif tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            yield tensor


def storage_bytes_in_use(tensors: Iterable[torch.Tensor]) -> dict[torch.UntypedStorage, int]:
    """How much of each storage the tensors cover, since a batch may be a slice of a whole data set."""
    used: dict[torch.UntypedStorage, int] = {}
    for part in dense_parts(tensors):
        storage = part.untyped_storage()
        used[storage] = min(used.get(storage, 0) + part.numel() * part.element_size(), storage.nbytes())
    return used


def clear_gradients(model: nn.Module, batch: Any) -> None:
    for tensor in (*model.parameters(), *Holdings(batch).tensors):
        if tensor.is_leaf:
            tensor.grad = None


@contextmanager
def random_state_kept(holdings: Holdings) -> Iterator[None]:
    """Puts back torch's, Python's and NumPy's random state, and that of the held generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    generators = [*torch_streams(tensor.device for tensor in holdings.tensors), *holdings.generators]
    states = [(generator, generator.get()) for generator in generators]
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set(state)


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
        for leaf, _ in leaves:
            leaf.grad = None
        with random_state_kept(holdings), versions_kept(holdings.tensors):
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
