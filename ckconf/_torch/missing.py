"""What happens when torch lacks a private name: the feature that needs it raises a `CkconfError` when used.

- `private` and `private_or` fetch a name as ckconf is imported.
- `needed_for` marks a function that names them through torch's modules. They are checked once, on import.
- `explained` goes round rarely run code that imports parts of torch, or reads its objects' attributes.

Where the names exist, the first two give torch's own object or the function itself: a call costs no more.
"""

import dis
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from traceback import walk_tb
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import torch

from ckconf._torch.releases import NEWEST, OLDEST
from ckconf.errors import CkconfError

POLICIES = "running a model under a policy"
SELECTIVE = "`mode: selective`"
REENTRANT = "`mode: reentrant`"
TILES = "`mode: tiled` and `mode: chunked_loss`"
WEIGHTS = "`offload_weights`"
OPTIMIZERS = "`offload_optimizer`"
COMPILED = "policies under torch.compile"
ESTIMATES = "estimates and plans"
CPU_MEASUREMENTS = "measuring memory on a CPU"
SHARDING = "models that FSDP shards"
JAGGED = "jagged tensors"

LOOKED_UP: set[str] = set()  # for the test that takes each away in turn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ABSENT = object()


class _StandIn(type):
    """A missing name is a class, so that it can still be a base class, an annotation or a key in a table."""

    message: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise CkconfError(cls.message)

    @property
    def default(cls) -> "_StandIn":
        """The overload of a missing op."""
        return cls

    Tensor = default


def _message(problem: str, feature: str) -> str:
    return (
        f"torch {torch.__version__} lacks a private name that ckconf needs for {feature}: {problem}. "
        f"Install a release from {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, or a newer ckconf."
    )


def private_or(path: str, fallback: Any) -> Any:
    """The object at a dotted path that starts with `torch`, else `fallback`."""
    LOOKED_UP.add(path)
    found: Any = torch
    for name in path.split(".")[1:]:
        if type(found) is ModuleType and not hasattr(found, name):
            with suppress(ImportError):
                found = import_module(f"{found.__name__}.{name}")  # its package may have deleted the name
                continue
        if (found := getattr(found, name, _ABSENT)) is _ABSENT:
            return fallback
    return found


def private(path: str, feature: str) -> Any:
    """The object at a dotted path that starts with `torch`, else a stand-in that raises when it is called."""
    found = private_or(path, _ABSENT)
    if found is _ABSENT:  # an exception, so that `except` may name it
        return _StandIn(path, (Exception,), {"message": _message(path, feature)})
    return found


def needed_for(feature: str) -> Callable[[_Function], _Function]:
    """Replaces a function with a stand-in if a private name that it reads from torch's modules is gone."""

    def check(function: _Function) -> Any:
        needed = [private(path, feature) for path in _private_paths_in(function)]
        return next((each for each in needed if isinstance(each, _StandIn)), function)

    return check


def _private_paths_in(function: Callable[..., Any]) -> Iterator[str]:
    """The chains of attributes in the function's code that start at one of torch's modules."""
    path = ""
    for instruction in dis.get_instructions(function):
        if path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += f".{instruction.argval}"
            continue
        if path.startswith("torch.") and "._" in path:
            yield path
        start = function.__globals__.get(instruction.argval) if instruction.opname == "LOAD_GLOBAL" else None
        path = start.__name__ if isinstance(start, ModuleType | _StandIn) else ""


@contextmanager
def explained(feature: str) -> Iterator[None]:
    """Turns a failed lookup in this package into ckconf's error. A `with` block or a decorator."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith((__package__, "unittest.mock")):
            raise  # from the user's code, which ran inside the block
        raise CkconfError(_message(str(error), feature)) from error
