"""Finding what a model or a batch holds, and putting it all back after a trial step."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ckconf._torch.estimating import has_own_dispatch, inner_tensors
from ckconf._torch.modules import MODULE_TABLES
from ckconf._torch.tensors import gradient_of
from ckconf.runtime.replay.containers import CONTAINERS
from ckconf.runtime.replay.walk import Walk

# A model may point at its trainer, and that at everything. This bound stops the walk short of it, and
# still reaches a cache's layers or a quantized weight's scales.
_OBJECT_DEPTH = 2
_NOT_MODEL_STATE = (
    "ckconf.runtime",
    "ckconf.transform",
    "logging",
    "queue",
    "threading",
    "torch.distributed",
)


class Holdings(Walk):
    """The tensors, generators and containers that can be reached from some roots, as they stand now.

    Unlike a region's walk, it enters hooks and torch's own objects, whose tensors take memory too.
    """

    most_items = 100_000
    largest_array_bytes = 800_000

    def __init__(self, *roots: Any) -> None:
        super().__init__()
        self.modules: list[nn.Module] = []
        self.add(enumerate(roots))
        self.tensors: list[torch.Tensor] = [entry[0] for entry in self.found]

    def replace(self, substitute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Swaps every tensor that sits in a container or an attribute, or in a tuple there."""
        self.contents.substituted({id(tensor): substitute(tensor) for tensor in self.tensors}).put_back()

    def put_back(self) -> None:
        """Gives each container and object the members that it had. Tensors' values are not touched."""
        self.contents.put_back()

    def _tensor(self, tensor: torch.Tensor, path: Hashable, is_state: bool, depth: int) -> None:
        if not inner_tensors(tensor):
            self._queue(vars(tensor).items(), path, is_state, depth)

    def _module(self, module: nn.Module, path: Hashable, is_state: bool, depth: int) -> None:
        self.modules.append(module)
        for name, value in self._note_table(vars(module)).items():
            if type(value) in CONTAINERS and not value:
                self.contents.empty.append(value)
            elif name in MODULE_TABLES:
                self._queue(self._note_table(value).items(), path, True, 0)
            else:
                self._pending.append((value, (path, name), True, 0))

    def _object(self, value: Any, path: Hashable, is_state: bool, depth: int) -> None:
        if issubclass(kind := type(value), (*CONTAINERS, tuple)):
            if len(value) <= self.most_items:
                self._enter(value, path, is_state, depth)
        elif depth < _OBJECT_DEPTH and not (
            issubclass(kind, type | ModuleType) or kind.__module__.startswith(_NOT_MODEL_STATE)
        ):
            self._enter(value, path, is_state, depth + 1)


def dense_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The plain strided tensors that hold the bytes: a DTensor's shard, a quantized weight's parts."""
    for tensor in tensors:
        if parts := inner_tensors(tensor):
            yield from dense_parts(parts.values())
        elif tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            yield tensor


def is_freed(part: torch.Tensor) -> bool:
    """Its storage was resized to nothing, as FSDP does. To read or write it would end the process."""
    return not has_own_dispatch(type(part)) and part.numel() > 0 and not part.untyped_storage().nbytes()


def storage_bytes_in_use(tensors: Iterable[torch.Tensor]) -> dict[torch.UntypedStorage, int]:
    """How much of each storage the tensors cover, since a batch may be a slice of a whole data set."""
    used: dict[torch.UntypedStorage, int] = {}
    for part in dense_parts(tensors):
        storage = part.untyped_storage()
        used[storage] = min(used.get(storage, 0) + part.numel() * part.element_size(), storage.nbytes())
    return used


def nodes_behind(tensors: Iterable[torch.Tensor]) -> set[Any]:
    """The nodes of autograd's graph that the tensors' own nodes lead to."""
    pending: list[Any] = [each.grad_fn for each in tensors if each.grad_fn is not None]
    nodes = set()
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return nodes


def leaves_of(nodes: Iterable[Any]) -> set[Any]:
    """Those that each add to the gradient of a leaf, which is their `variable`."""
    return {node for node in nodes if hasattr(node, "variable")}


def clear_gradients(model: nn.Module, batch: Any) -> None:
    for tensor in (*model.parameters(), *Holdings(batch).tensors):
        if gradient_of(tensor) is not None:  # a trace may not write to the data that it shares
            tensor.grad = None
