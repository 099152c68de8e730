"""What one call did, in order, and how little of it the tape needs to see in the calls that follow."""

from collections.abc import Hashable, Iterable
from enum import Enum, auto
from types import BuiltinFunctionType, MethodDescriptorType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckconf.graph.ops import OpFacts
from ckconf.graph.partition import Action


class Handling(Enum):
    """What a torch function's call needs."""

    RUN = auto()  # nothing
    TRACK = auto()  # a recipe reads its result, or it lingers
    RECORD = auto()  # it is one op, and can itself be called again
    DISPATCH = auto()  # it writes in place, or some of its ops run again or linger: the tape is shown each


class Event(NamedTuple):
    # A torch function, an op under `DISPATCH`, a saved tensor's dtype, a submodule's name; None at the end
    key: object
    ops_before: int = 0
    handling: Handling = Handling.RUN
    signature: Hashable = None  # under `RECORD`
    # A recorded call holds this result to the end, when it finds that backward has no use for it.
    # Later calls hold it as long, so that a step's peak is the same whether or not it is recorded.
    lingers: bool = False
    action: Action = Action.HOLD  # of an op
    places: tuple[int, ...] = ()  # of an op's results that get a recipe
    is_result: bool = False  # of a saved tensor: whether the call made it
    is_dropped: bool = False  # of a saved tensor


class Route(NamedTuple):
    events: list[Event]
    ops: list[tuple[OpFacts, tuple[str, ...]]]  # every op, with the submodules that it ran inside


class Routes:
    """The route of one region in one situation."""

    def __init__(self) -> None:
        self.current: Route | None = None
        self._latest: Route | None = None
        self._was_left = False

    def learn(self, route: Route | None) -> None:
        """Once a call has left a route, the next is followed only if two calls in a row take it."""
        if not self._was_left or route == self._latest:
            self.current = route
        self._latest = route

    def note_left(self) -> None:
        self.current = self._latest = None
        self._was_left = True


_TORCH_MODULES = ("torch._tensor", "torch.functional", "torch.nn.functional")
_KINDS: dict[type, type] = {
    **dict.fromkeys((Tensor, nn.Parameter), Tensor),
    **dict.fromkeys((int, float), float),
    **{kind: kind for kind in (NoneType, torch.Size, torch.dtype, torch.device, torch.memory_format)},
}


def is_torchs_own(function: object) -> bool:
    """Whether the function's result follows from its arguments, and from no state that forward may change."""
    is_native = isinstance(function, BuiltinFunctionType | MethodDescriptorType)
    return is_native or getattr(function, "__module__", None) in _TORCH_MODULES


def is_in_place(function: object) -> bool:
    """By its name, since one call may write nothing, as `dropout_` does with a probability of 0."""
    name = getattr(function, "__name__", "")
    return name.endswith("_") and not name.endswith("__")


def signature_of(args: Any, kwargs: Any) -> Hashable:
    """What chooses the op behind a torch function: flags, strings and the kinds of the other arguments.

    None if an argument could change before backward, as an array can.
    """
    try:
        return _kinds_of(args), (kwargs and (*kwargs, *_kinds_of(kwargs.values()))) or ()
    except KeyError:
        return None


def _kinds_of(values: Iterable[Any]) -> tuple[Any, ...]:
    kinds: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is bool or kind is str:
            kinds.append(value)
        else:
            kinds.append(_kinds_of(value) if kind is tuple or kind is list else _KINDS[kind])
    return tuple(kinds)
