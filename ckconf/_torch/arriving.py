"""The ways by which a module gets a parameter without torch's registration hook being called."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any
from unittest import mock

from torch import Tensor, nn

from ckconf._torch.missing import WEIGHTS, explained

Convert = Callable[[Tensor], Tensor]
Listener = Callable[[str, Tensor | None], None]  # is given the name that was set, and what it had before


class _WatchedTable(dict[str, Any]):
    listener: Listener

    def __setitem__(self, name: str, value: Any) -> None:
        old = self.get(name)
        super().__setitem__(name, value)
        self.listener(name, old)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Under each of their names. A module that is still being built or unpickled has none."""
    table = vars(module).get("_parameters", {})
    return {name: each for name, each in table.items() if isinstance(each, nn.Parameter)}


def watch_parameters(module: nn.Module, listener: Listener) -> None:
    """accelerate and diffusers fill a module by writing straight to its table."""
    if type(table := vars(module).get("_parameters")) is dict:
        watched = _WatchedTable(table)
        watched.listener = listener
        vars(module)["_parameters"] = watched


def unwatch_parameters(module: nn.Module) -> None:
    if type(table := vars(module).get("_parameters")) is _WatchedTable:
        vars(module)["_parameters"] = dict(table)


@explained(WEIGHTS)
def conversions_through(
    around: Callable[[nn.Module, Convert, Callable[[Convert], Any]], Any],
) -> AbstractContextManager[Any]:
    """`to`, `cuda` and `to_empty` then call `around(module, convert, proceed)` for each module."""
    original = nn.Module._apply

    @wraps(original)
    def applied(module: nn.Module, fn: Convert, *args: Any, **kwargs: Any) -> Any:
        return around(module, fn, lambda convert: original(module, convert, *args, **kwargs))

    return mock.patch.object(nn.Module, "_apply", applied)
