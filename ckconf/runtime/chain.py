"""Whether a `forward` that someone else has set still leads to a given callable."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_MOST_OBJECTS = 1000


def leads_to(module: nn.Module, wanted: object) -> bool:
    """Follows closures, partials and plain objects, and callables on the module, such as `_old_forward`."""
    found = vars(module).get("forward")
    if found is None or (type(found) is MethodType and found.__func__ is type(module).forward):
        return False
    pending = [value for name, value in vars(module).items() if "forward" in name and callable(value)]
    seen = set(map(id, pending))
    for value in pending:
        if value is wanted:
            return True
        for each in _referents(value) if len(pending) < _MOST_OBJECTS else ():
            if id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
    return False


def _referents(value: Any) -> Iterable[Any]:
    """Never `__wrapped__`, which stays when a library takes a link out of its chain."""
    if (kind := type(value)) is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, partial):
        return value.func, *value.args, *value.keywords.values()
    if kind is FunctionType:
        found = [*(value.__defaults__ or ())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
        return found
    if issubclass(kind, nn.Module | Tensor | ModuleType | type) or not kind.__dictoffset__:
        return ()
    return [each for name, each in vars(value).items() if name != "__wrapped__"]
