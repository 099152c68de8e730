"""The variables of the user's own code: globals, class attributes, thread-locals, and its functions' state.

No copy of an object can take these along, since the copy has the same class. So for the length of a trace
they are bound to copies of their values, and the values themselves are never touched.
"""

import dis
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ckconf.runtime.replay.code import imported_by
from ckconf.runtime.replay.containers import Part
from ckconf.runtime.replay.scope import CACHED_FUNCTION

UNBOUND: Any = object()

_INSTALLED = ("site-packages", "dist-packages")


class Variable(NamedTuple):
    key: tuple[int, str]  # the same wherever the variable is met
    value: Any
    bind: Callable[[Any], None]


def is_users(module_name: object) -> bool:
    """Whether a module is of the running program, and not of Python, an installed library or ckconf."""
    package = str(module_name).partition(".")[0]
    main = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    if package == "ckconf" or package in sys.stdlib_module_names - {"__main__"}:
        return False
    module = sys.modules.get(package)
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    file = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    return package in ("__main__", main.partition(".")[0]) or not (file and _is_installed(file))


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or any(part in _INSTALLED for part in path.parts)


def globals_of(function: FunctionType) -> Iterator[Variable]:
    """Those that the user's own function names, also as attributes of the user's other modules."""
    if not is_users(function.__globals__.get("__name__")):
        return
    named, attributes = _names_in(function.__code__)
    entered = {each for name, each in imported_by(function).items() if is_users(name)}
    scopes = [
        (function.__globals__, named),
        *((vars(each), attributes & vars(each).keys()) for each in entered),
    ]
    for scope, names in scopes:
        for name in names:
            value = scope.get(name, UNBOUND)
            if not issubclass(type(value), ModuleType):
                yield Variable((id(scope), name), value, partial(_bind_item, scope, name))
            elif value not in entered and is_users(value.__name__):
                entered.add(value)
                scopes.append((vars(value), attributes.intersection(vars(value))))


def state_of(function: FunctionType) -> Iterator[Variable]:
    """Its closure, default arguments and attributes."""
    yield from map(variable_in, function.__closure__ or ())
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        if (value := getattr(function, name)) is not None:
            yield Variable((id(function), name), value, partial(setattr, function, name))


def variable_for(owner: Any, part: Part) -> Variable:
    """All that a thread-local or a context variable holds for this thread."""
    return Variable((id(owner), ""), part.read(owner), partial(part.write, owner))


def variable_in(cell: CellType) -> Variable:
    return Variable((id(cell), ""), contents_of(cell), partial(bind_cell, cell))


def attributes_of(cls: type) -> Iterator[Variable]:
    yield Variable((id(cls), ""), " ".join(vars(cls)), partial(_delete_others, cls))
    for name, value in vars(cls).items():
        if not name.startswith("__") and (
            type(value) is CACHED_FUNCTION or not hasattr(type(value), "__get__")
        ):
            yield Variable((id(cls), name), value, partial(_bind_attribute, cls, name))


def methods_of(cls: type) -> Iterator[FunctionType]:
    for value in vars(cls).values():
        if type(value) in (staticmethod, classmethod, property):
            value = value.fget if type(value) is property else value.__func__
        if type(value) is FunctionType:
            yield value


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def bind_cell(cell: CellType, value: Any) -> None:
    if value is UNBOUND:
        with suppress(ValueError):
            del cell.cell_contents
    else:
        cell.cell_contents = value


def _bind_item(scope: dict[str, Any], name: str, value: Any) -> None:
    if value is UNBOUND:
        scope.pop(name, None)
    else:
        scope[name] = value


def _bind_attribute(cls: type, name: str, value: Any) -> None:
    if vars(cls).get(name, UNBOUND) is not value:  # which spares an Enum, whose members cannot be set
        setattr(cls, name, value)


def _delete_others(cls: type, names: str) -> None:
    for name in vars(cls).keys() - names.split():
        delattr(cls, name)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals, and all other names, in some code and in the functions that it defines."""
    named = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    attributes = (name for name in code.co_names if not name.startswith("__"))
    return (
        frozenset(named).union(*(each[0] for each in inner)),
        frozenset(attributes).union(*(each[1] for each in inner)),
    )
