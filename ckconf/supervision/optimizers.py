"""A trainer's optimizers: found inside their wrappers, and built again for a trace."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def unwrapped(optimizers: Iterable[Any]) -> list[Optimizer]:
    """Those that update weights, each once: not accelerate's or Lightning's wrappers, nor one such as SAM."""
    found: list[Optimizer] = []
    for optimizer in optimizers:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if isinstance(optimizer, Optimizer) and optimizer.param_groups:
            inner = _inner(optimizer).values()
            only_wraps = inner and _weights([optimizer]) <= _weights(inner)
            found += unwrapped(inner) if only_wraps else [optimizer]
    parts = [each for optimizer in found for each in _inner(optimizer).values()]
    return [each for each in dict.fromkeys(found) if each not in parts]


def with_state(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """A `ZeroRedundancyOptimizer` leaves the state and the update of this rank's share to a local one."""
    sharding = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    found = (getattr(each, "optim", None) if isinstance(each, sharding) else each for each in optimizers)
    return [each for each in found if isinstance(each, Optimizer)]


def _inner(optimizer: Optimizer) -> dict[str, Optimizer]:
    held = vars(optimizer).items()
    return {name: each for name, each in held if isinstance(each, Optimizer) and each is not optimizer}


def _weights(optimizers: Iterable[Optimizer]) -> set[int]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {id(weight) for group in groups for weight in group["params"]}


def rebuilt(optimizers: Sequence[Optimizer], trainable: Sequence[nn.Parameter]) -> Callable[..., Any] | None:
    """For `Step`: builds optimizers with the classes, groups and attributes of the trainer's own."""
    places = {id(parameter): place for place, parameter in enumerate(trainable)}
    recipes = [
        _Recipe(each, places) for each in with_state(optimizers) if not _weights([each]).isdisjoint(places)
    ]
    return (lambda parameters: [each.build(parameters) for each in recipes]) if recipes else None


class _Recipe:
    """An optimizer without its state, and with its weights' `places` for the weights."""

    def __init__(self, optimizer: Optimizer, places: Mapping[int, int]) -> None:
        self._kind, self._arguments = type(optimizer), _arguments(optimizer)
        self._attributes = _attributes(optimizer)
        self._inner = {name: _Recipe(each, places) for name, each in _inner(optimizer).items()}
        self._groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [places[id(each)] for each in group["params"] if id(each) in places]}
            for group in optimizer.param_groups
        ]

    def build(self, parameters: Sequence[nn.Parameter]) -> Optimizer:
        """By the constructor if that takes the groups back, since it may make the state.

        Then come the real one's attributes, since `defaults` need not have every setting: bitsandbytes keeps
        the width of its state elsewhere.
        """

        def groups() -> list[dict[str, Any]]:
            return [each | {"params": [parameters[n] for n in each["params"]]} for each in self._groups]

        try:
            made = self._kind(groups(), **self._arguments)
        except Exception:
            made = object.__new__(self._kind)
            vars(made).update(self._attributes)
            Optimizer.__init__(made, groups(), {})
            vars(made).update({name: each.build(parameters) for name, each in self._inner.items()})
        vars(made).update(self._attributes)
        return made


def _arguments(optimizer: Optimizer) -> dict[str, Any]:
    _, *accepted = inspect.signature(type(optimizer)).parameters.values()
    kept = vars(optimizer)
    required = {
        each.name: kept[each.name] for each in accepted if each.default is each.empty and each.name in kept
    }
    return required | {
        each.name: optimizer.defaults[each.name] for each in accepted if each.name in optimizer.defaults
    }


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Less hooks, a scheduler's wrapper of `step`, and what the constructor makes for its own parameters."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups")
        and not name.endswith("_hooks")
        and not isinstance(value, FunctionType | MethodType | Optimizer)
        and not _has_tensors(value)
    }


def _has_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _has_tensors([*value, *value.values()])
    return (
        any(map(_has_tensors, value)) if isinstance(value, list | tuple | set) else isinstance(value, Tensor)
    )
