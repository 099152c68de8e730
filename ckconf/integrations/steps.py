"""Describes a trainer's own step as a `Step`, so that it can be estimated."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckconf.errors import CkconfError
from ckconf.memory.state import Holdings, dense_parts

Call = tuple[tuple[Any, ...], dict[str, Any]]
Extents = dict[str | int, int]


class SkippedBatch(CkconfError):
    """Raised by a step's loss where the trainer would not train on the batch."""


class CallLoss:
    """Calls a module, and gives the loss that it returns, or a stand-in where its caller computes one.

    The stand-in holds nothing, or with `as_cross_entropy`, what a cross-entropy of the output would.
    """

    def __init__(self, module: nn.Module, *, as_cross_entropy: bool = False) -> None:
        self._module = module
        self._as_cross_entropy = as_cross_entropy

    def __call__(self, model: nn.Module, call: Call) -> torch.Tensor:
        output = self._module(*call[0], **call[1])
        if isinstance(output, Mapping) and output.get("loss") is not None:
            return output["loss"].mean()
        tensors = [tensor for tensor in Holdings(output).tensors if tensor.requires_grad]
        if not tensors:
            raise SkippedBatch
        result = next((tensor for tensor in tensors if tensor.numel() == 1), tensors[0])
        if result.numel() > 1 and self._as_cross_entropy:
            rows = result.reshape(-1, result.shape[-1])
            return nn.functional.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.long))
        return result.mean()

    def with_cross_entropy(self) -> "CallLoss":
        return CallLoss(self._module, as_cross_entropy=True)


class CallWatcher:
    """A forward pre-hook that reports calls with gradients on. In a copied model it does nothing."""

    def __init__(self, observe: Callable[[Call], None] | None = None) -> None:
        self._observe = observe

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._observe is not None and torch.is_grad_enabled():
            self._observe((args, kwargs))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def extents_of(batch: Any) -> Extents:
    """The count of elements, and each dimension's greatest length: fewer but longer rows can cost more."""
    tensors = Holdings(batch).tensors
    extents: Extents = {"elements": sum(tensor.numel() for tensor in tensors)}
    for tensor in tensors:
        for dimension, length in enumerate(() if tensor.is_nested else tensor.shape):
            extents[dimension] = max(extents.get(dimension, 0), length)
    return extents


def bytes_beside(model: nn.Module, others: Iterable[nn.Module], device: torch.device) -> int:
    """What other models, such as a teacher, hold on the device and do not share with `model`."""

    def storages(modules: Iterable[nn.Module]) -> set[torch.UntypedStorage]:
        tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
        return {part.untyped_storage() for part in dense_parts(tensors) if part.device == device}

    return sum(storage.nbytes() for storage in storages(others) - storages([model]))


def unwrapped(optimizers: Iterable[Any]) -> list[Optimizer]:
    """The optimizers inside accelerate's and Lightning's wrappers, less those with nothing to update."""
    found = []
    for optimizer in optimizers:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if isinstance(optimizer, Optimizer) and optimizer.param_groups:
            found.append(optimizer)
    return found


class Together:
    """Several optimizers as one, as far as estimating and measuring look at it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[torch.Tensor, Any]:
        return {key: value for optimizer in self._optimizers for key, value in optimizer.state.items()}

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()


def optimizer_like(optimizers: Sequence[Optimizer], model: nn.Module) -> Callable[..., Any] | None:
    """For `Step`: builds optimizers with the classes, groups and settings of the trainer's own."""
    places = {id(p): place for place, p in enumerate(p for p in model.parameters() if p.requires_grad)}

    def rebuilt(optimizer: Optimizer, parameters: list[nn.Parameter]) -> Optimizer:
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [parameters[places[id(p)]] for p in group["params"] if id(p) in places]}
            for group in optimizer.param_groups
        ]
        accepted = inspect.signature(type(optimizer)).parameters
        return type(optimizer)(groups, **{k: v for k, v in optimizer.defaults.items() if k in accepted})

    def build(trainable: Iterable[nn.Parameter]) -> Optimizer | Together:
        parameters = list(trainable)
        made = [rebuilt(optimizer, parameters) for optimizer in optimizers]
        return made[0] if len(made) == 1 else Together(made)

    return build if optimizers else None
