"""One call of a module, made repeatable on other rows and with other tensors for its weights."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.modules import MODULE_TABLES
from ckconf.runtime.replay.settings import Settings
from ckconf.runtime.tensors import is_shape_only, is_strided, tensors_in

_CONTAINERS = (dict, OrderedDict, list, set)
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)


class Untileable(Exception):
    """Says why tiles might not give the module's own result. It completes "it cannot be tiled: ..."."""


class ModuleCall:
    """Holds the module's attributes and torch's settings as the call found them, and none of its inputs."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.module, self.forward = module, forward
        self._names = list(kwargs)
        arguments = [*args, *kwargs.values()]
        self._input_places = [place for place, value in enumerate(arguments) if isinstance(value, Tensor)]
        self._constants = [None if isinstance(value, Tensor) else value for value in arguments]
        self._settings = Settings()
        self._states = [(each, _copied(vars(each))) for each in module.modules()]
        slots: dict[int, list[tuple[dict[str, Any], str]]] = {}
        self.weights: list[Tensor] = []  # parameters, buffers and tensor attributes, each once
        for _, state in self._states:
            for table in (
                state,
                *(state[name] for name in MODULE_TABLES[:2] if type(state.get(name)) is dict),
            ):
                for key, value in table.items():
                    if isinstance(value, Tensor):
                        self.weights += [] if id(value) in slots else [value]
                        slots.setdefault(id(value), []).append((table, key))
        self._slots = list(slots.values())
        inputs = inputs_of(args, kwargs)
        self.has_values = not any(map(is_shape_only, inputs + self.weights[:1]))
        self._ndim = inputs[0].ndim if inputs else 0

    def check_inputs(self, inputs: Sequence[Tensor]) -> None:
        if not inputs or inputs[0].ndim < 2 or not inputs[0].is_floating_point():
            raise Untileable("its first tensor is not a floating-point one with an axis of tokens")
        if not all(is_strided(tensor) and tensor.shape[:-1] == inputs[0].shape[:-1] for tensor in inputs):
            raise Untileable("its inputs are not all plain tensors with one row for each token")
        if any(True for _ in tensors_in(self._constants)):
            raise Untileable("it takes tensors inside a container")

    def situation(self, inputs: Sequence[Tensor]) -> Hashable:
        """All that may decide which ops the call runs, but for the number of rows."""
        device = inputs[0].device.type
        return (
            *(tuple(_outlines(state.values())) for _, state in self._states),
            *((weight.dtype, weight.shape, weight.requires_grad) for weight in self.weights),
            *((tensor.ndim, tensor.shape[-1], tensor.dtype, tensor.device) for tensor in inputs),
            *self._names,
            *_outlines(self._constants),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            if device != "meta"
            else None,
        )

    def code(self) -> tuple[Any, ...]:
        """The classes and functions that the call may run."""
        held = (value for _, state in self._states for value in state.values() if inspect.isroutine(value))
        forwards = ((type(module), type(module).forward) for module, _ in self._states)
        return getattr(self.forward, "func", self.forward), *forwards, *held

    def run(self, inputs: Sequence[Tensor], weights: Mapping[int, Tensor], *modes: Any) -> Any:
        """Call forward on these inputs under `modes`, with `weights` for those at the same places."""
        arguments = list(self._constants)
        for place, tensor in zip(self._input_places, inputs, strict=True):
            arguments[place] = tensor
        positional = len(arguments) - len(self._names)
        with ExitStack() as undo:
            restore_settings(self._settings, undo)
            for mode in modes:  # after the settings, which bring the call's own function modes
                undo.enter_context(mode)
            for place, weight in weights.items():
                self._assign(place, weight)
                undo.callback(self._assign, place, self.weights[place])
            for module, state in self._states:
                undo.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", state)
            return self.forward(
                *arguments[:positional], **dict(zip(self._names, arguments[positional:], strict=True))
            )

    def shaped(self, matrix: Tensor) -> Tensor:
        """Some rows, with as many axes as the call's input has."""
        return matrix.contiguous().view(*[1] * (self._ndim - 2), *matrix.shape)

    def attributes(self) -> list[dict[str, Any]]:
        """A copy of each module's attributes, as the runs so far have left them."""
        return [_copied(state) for _, state in self._states]

    def changes_since(self, earlier: list[dict[str, Any]]) -> list[tuple[nn.Module, str, Any]]:
        """The attributes that runs have set. They set them on this call's copy, never on the module."""
        return [
            (module, name, value)
            for (module, state), before in zip(self._states, earlier, strict=True)
            for name, value in state.items()
            if name not in before or not _same(value, before[name])
        ]

    def _assign(self, place: int, tensor: Tensor) -> None:
        for table, key in self._slots[place]:
            table[key] = tensor


def inputs_of(args: Any, kwargs: Any) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def restore_settings(settings: Settings, undo: ExitStack) -> None:
    """Without autocast's cache, which would hold a cast of every stand-in until the outermost block ends."""
    settings.restore(undo)
    undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)


def stand_in(weight: Tensor, values: Tensor | None = None) -> Tensor:
    """A leaf with the weight's values and attributes, but none of its hooks."""
    tensor = (weight if values is None else values).detach()
    if type(weight) is nn.Parameter:
        tensor = nn.Parameter(tensor, weight.requires_grad)
    if is_strided(weight):
        vars(tensor).update(vars(weight))
    return tensor.requires_grad_(weight.requires_grad)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}


def _outlines(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in _CONSTANTS:
            yield value
        elif type(value) is list:
            yield tuple(item if type(item) in _CONSTANTS else None for item in value)
        else:
            yield len(value) if type(value) in _CONTAINERS else type(value)


def _same(left: Any, right: Any) -> bool:
    if left is right or type(left) is not type(right):
        return left is right
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(map(_same, left.values(), right.values()))
    if isinstance(left, list):
        return len(left) == len(right) and all(map(_same, left, right))
    return type(left) in (*_CONSTANTS, set) and left == right
