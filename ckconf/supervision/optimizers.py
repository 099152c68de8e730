"""A trainer's optimizers: found inside their wrappers, and built again for a trace."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def unwrapped(optimizers: Iterable[Any]) -> list[Optimizer]:
    """The optimizers inside accelerate's and Lightning's wrappers, less those with nothing to update."""
    found = []
    for optimizer in optimizers:
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if isinstance(optimizer, Optimizer) and optimizer.param_groups:
            found.append(optimizer)
    return found


def rebuilt(optimizers: Sequence[Optimizer], trainable: Sequence[nn.Parameter]) -> Callable[..., Any] | None:
    """For `Step`: builds optimizers with the classes, groups and attributes of the trainer's own.

    Each is constructed, since that may make its state. Then it is given the real one's attributes, since
    `defaults` need not have every setting: bitsandbytes keeps the width of its state elsewhere.
    """
    places = {id(parameter): place for place, parameter in enumerate(trainable)}
    recipes = []
    for optimizer in optimizers:
        groups = [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [places[id(each)] for each in group["params"] if id(each) in places]}
            for group in optimizer.param_groups
        ]
        if any(group["params"] for group in groups):
            recipes.append((type(optimizer), groups, _arguments(optimizer), _attributes(optimizer)))

    def build(parameters: Sequence[nn.Parameter]) -> list[Optimizer]:
        made = []
        for kind, groups, arguments, attributes in recipes:
            filled = [
                group | {"params": [parameters[place] for place in group["params"]]} for group in groups
            ]
            made.append(kind(filled, **arguments))
            vars(made[-1]).update(attributes)
        return made

    return build if recipes else None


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
