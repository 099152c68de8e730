"""The variables of the user's own code: globals, class attributes, thread-locals, and its functions' state.

No copy of an object can take these along, since the copy has the same class. So for the length of a trace
they are bound to copies of their values, and the values themselves are never touched.
`threads` does the binding.
"""

import dis
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial, partialmethod
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ckconf.runtime.replay.code import home_of, imported_by
from ckconf.runtime.replay.containers import Part
from ckconf.runtime.replay.scope import CACHED_FUNCTION

UNBOUND: Any = object()

_INSTALLED = ("site-packages", "dist-packages")
_METHOD_WRAPPERS: dict[Any, tuple[str, ...]] = {
    staticmethod | classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    cached_property | partialmethod: ("func",),
}
_ASSIGNS = re.compile("(STORE|DELETE)_(GLOBAL|ATTR|DEREF)")


class Variable(NamedTuple):
    key: tuple[int, str]  # the same wherever the variable is met
    name: str  # by which code uses it, if any
    value: Any
    read: Callable[[], Any]
    bind: Callable[[Any], None]


class CodeNames(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]  # and the globals
    assigned: frozenset[str]  # those of both, and of its closure, that it sets or deletes


class HeldModules:
    """The user's modules that are met as values. Any of the user's code may name their variables."""

    def __init__(self) -> None:
        self._scopes: list[dict[str, Any]] = []
        self._names: set[str] = set()

    def add(self, module: ModuleType) -> Iterator[Variable]:
        if type(module) is ModuleType and is_users(vars(module).get("__name__")):
            self._scopes.append(scope := vars(module))
            yield from (_item(scope, name) for name in self._names.intersection(scope))

    def named_by(self, function: FunctionType) -> Iterator[Variable]:
        if is_users(function.__globals__.get("__name__")):
            new = names_of(function.__code__).attributes - self._names
            self._names |= new
            yield from (_item(scope, name) for scope in self._scopes for name in new.intersection(scope))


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
    named, attributes, _ = names_of(function.__code__)
    entered = {each for name, each in imported_by(function).items() if is_users(name)}
    scopes = [
        (function.__globals__, named),
        *((vars(each), attributes & vars(each).keys()) for each in entered),
    ]
    for scope, names in scopes:
        for name in names:
            value = scope.get(name, UNBOUND)
            if not issubclass(type(value), ModuleType):
                yield _item(scope, name)
            elif value not in entered and is_users(value.__name__):
                entered.add(value)
                scopes.append((vars(value), attributes.intersection(vars(value))))


def _variable(
    owner: Any, place: str, name: str, read: Callable[[], Any], bind: Callable[[Any], None]
) -> Variable:
    return Variable((id(owner), place), name, read(), read, bind)


def _item(scope: dict[str, Any], name: str) -> Variable:
    return _variable(scope, name, name, partial(scope.get, name, UNBOUND), partial(_bind_item, scope, name))


def state_of(function: FunctionType) -> Iterator[Variable]:
    """Its closure, default arguments and attributes."""
    yield from map(variable_in, function.__closure__ or (), function.__code__.co_freevars)
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        if (read := partial(getattr, function, name))() is not None:
            yield _variable(function, name, function.__name__, read, partial(setattr, function, name))


def variable_for(owner: Any, part: Part) -> Variable:
    """All that a thread-local or a context variable holds for this thread."""
    return _variable(owner, "", "", partial(part.read, owner), partial(part.write, owner))


def hooks_in(table: dict[int, Any]) -> Variable:
    """The hooks in one of torch's global tables, but for ckconf's own."""

    def read() -> dict[int, Any]:
        return {key: hook for key, hook in table.items() if not home_of(hook).startswith("ckconf.")}

    def bind(hooks: dict[int, Any]) -> None:
        # A library that has added one meanwhile would not add it again.
        wanted = {key: hook for key, hook in table.items() if not is_users(home_of(hook))} | hooks
        if wanted.keys() != table.keys():
            table.clear()
        table.update(sorted(wanted.items()))

    return _variable(table, "", "", read, bind)


def variable_in(cell: CellType, name: str = "") -> Variable:
    return _variable(cell, "", name, partial(contents_of, cell), partial(bind_cell, cell))


def attributes_of(cls: type) -> Iterator[Variable]:
    yield _variable(cls, "", "", partial(_attribute_names, cls), partial(_delete_others, cls))
    for name, value in list(vars(cls).items()):
        if not name.startswith("__") and (
            type(value) is CACHED_FUNCTION or not hasattr(type(value), "__get__")
        ):
            read = partial(vars(cls).get, name, UNBOUND)
            yield _variable(cls, name, name, read, partial(_bind_attribute, cls, name))


def methods_of(cls: type) -> Iterator[FunctionType]:
    for value in list(vars(cls).values()):
        inner = (names for kind, names in _METHOD_WRAPPERS.items() if issubclass(type(value), kind))
        for each in [value, *(getattr(value, name) for name in next(inner, ()))]:
            if type(each) is FunctionType:
                yield each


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


def _attribute_names(cls: type) -> str:
    return " ".join(name for name in list(vars(cls)) if not name.startswith("__"))


def _delete_others(cls: type, names: str) -> None:
    for name in set(_attribute_names(cls).split()).difference(names.split()):
        delattr(cls, name)


@lru_cache(maxsize=4096)
def names_of(code: CodeType) -> CodeNames:
    """The names in some code and in the functions that it defines."""
    instructions = list(dis.get_instructions(code))
    own = CodeNames(
        frozenset(each.argval for each in instructions if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))),
        frozenset(name for name in code.co_names if not name.startswith("__")),
        frozenset(each.argval for each in instructions if _ASSIGNS.fullmatch(each.opname)),
    )
    inner = [names_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    return CodeNames(*(frozenset().union(*each) for each in zip(own, *inner, strict=True)))
