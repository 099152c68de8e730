"""State that lies outside objects: the globals, closures and class attributes that a program's code names.

Installed libraries' code is not read. Their globals are machinery, which must go on through a replay.
"""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckconf.runtime.replay.code import Names, is_own_function, is_own_module, names_in
from ckconf.runtime.replay.containers import ATTRIBUTES, CONTAINERS, Cell, Part, named_part, parts_of
from ckconf.runtime.replay.probe import SMALL_BYTES
from ckconf.runtime.tensors import tensors_in
from ckconf.runtime.undo import Undo

Store = tuple[Any, Part]

CACHED_FUNCTION = type(lru_cache(len))
FOLLOWED = (
    type,
    FunctionType,
    MethodType,
    BuiltinMethodType,
    partial,
    CACHED_FUNCTION,
    ModuleType,
    ContextVar,
    weakref.ref,
)
# Methods that no forward calls, and that name much.
_SETTING_UP = ("__init__", "__post_init__", "__new__", "__repr__", "__init_subclass__")
_LONGEST_LOG = 4096  # nothing empties a longer one in each step


class Scope(NamedTuple):
    state: list[Store]
    logs: list[Store]  # which the code only adds to
    takes_data: bool = False


def scope_of(value: Any) -> Scope | None:
    """The variables of a function or a Python module, where it is the program's own."""
    if is_own_function(value):
        return _scope_of_functions([value])
    if isinstance(value, ModuleType) and is_own_module(value.__name__):
        names = [name for name, each in vars(value).items() if not (callable(each) or name[:2] == "__")]
        return Scope([(value, named_part(names))], [])
    return Scope([(value, _CONTEXT_VARIABLE)], []) if type(value) is ContextVar else None


def function_behind(value: Any) -> Any:
    """The function that a partial or a bound method calls. Any other callable is its own."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    return value


def is_own_callable(value: Any) -> bool:
    function = function_behind(value)
    return is_own_function(inspect.unwrap(function)) or scope_of_class(type(function)) is not None


def referents_of(value: Any) -> Iterable[tuple[str, Any]]:
    """What a callable or a weak reference leads to, and cannot be given another of."""
    if (kind := type(value)) is MethodType:
        is_followed = is_own_function(value.__func__) or isinstance(value.__self__, nn.Module)
        return [("__self__", value.__self__), ("__func__", value.__func__)] * is_followed
    if kind is BuiltinMethodType:
        return [("__self__", value.__self__)] * isinstance(value.__self__, CONTAINERS)
    if kind is partial:
        return ("func", value.func), ("args", value.args), ("keywords", value.keywords)
    if kind is weakref.ref:
        return [("referent", value())]
    is_wrapper = kind in (FunctionType, CACHED_FUNCTION) and "__wrapped__" in vars(value)
    return [("__wrapped__", value.__wrapped__)] if is_wrapper else ()


def _scope_of_class(cls: type) -> Scope | None:
    owners = [base for base in cls.__mro__ if is_own_module(base.__module__)]
    functions = [
        function
        for base in owners
        for name, member in vars(base).items()
        if name not in _SETTING_UP
        for function in _functions_in(member)
    ]
    if not owners:
        return None
    scope, names = _scope_of_functions(functions), _names_in(functions)
    for base in owners:
        plain = [
            n
            for n, v in vars(base).items()
            if not (n.startswith(("__", "_abc")) or hasattr(type(v), "__get__"))
        ]
        _add(scope, base, plain, names.attributes - names.used)
    return scope


scope_of_class: Callable[[type], Scope | None] = lru_cache(maxsize=1024)(_scope_of_class)


def _functions_in(member: Any) -> Iterator[Any]:
    if isinstance(member, property | staticmethod | classmethod):
        member = member.fget if isinstance(member, property) else member.__func__
    if type(member) in (FunctionType, CACHED_FUNCTION):
        yield from filter(is_own_function, {member, inspect.unwrap(member)})


def _names_in(functions: Iterable[Any]) -> Names:
    names = Names()
    for function in functions:
        names |= names_in(function.__code__)
    return names


def _scope_of_functions(functions: list[Any]) -> Scope:
    names = _names_in(functions)
    scope, logs = Scope([], [], names.takes_data), (names.variables | names.attributes) - names.used
    for namespace in {id(each.__globals__): each.__globals__ for each in functions}.values():
        found = [name for name in sorted(names.variables) if name in namespace]
        modules = {name: namespace[name] for name in found if isinstance(namespace[name], ModuleType)}
        _add(scope, _Globals(namespace), [name for name in found if name not in modules], logs)
        _add_modules(scope, modules.values(), names.attributes, logs, set())
    for function in functions:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            (scope.logs if name in logs else scope.state).append((cell, _CELL))
        scope.state.append((function, _DEFAULTS))
        scope.state.extend([(function, ATTRIBUTES)] * bool(vars(function)))
    return scope


def _add_modules(scope: Scope, modules: Iterable[Any], names: Any, logs: Any, seen: set[str]) -> None:
    """For `settings.scale`: of a module that is named, only the attributes that the code has."""
    for module in modules:
        if module is os and not names.isdisjoint(("environ", "getenv")):
            scope.state.append((os.environ, named_part(["_data"])))
        if is_own_module(module.__name__) and module.__name__ not in seen:
            seen.add(module.__name__)
            found = {name: vars(module)[name] for name in sorted(names & vars(module).keys())}
            _add(scope, module, [n for n, each in found.items() if not isinstance(each, ModuleType)], logs)
            inner = [each for each in found.values() if isinstance(each, ModuleType)]
            _add_modules(scope, inner, names, logs, seen)


def _add(scope: Scope, owner: Any, names: list[str], logs: frozenset[str]) -> None:
    for stores, is_log in ((scope.state, False), (scope.logs, True)):
        if chosen := [name for name in names if (name in logs) is is_log]:
            stores.append((owner, named_part(chosen)))


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _read_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # it has yet to be assigned
        return []


def _read_variable(variable: ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


_CELL = Part(_read_cell, lambda cell, items: setattr(cell, "cell_contents", *items) if items else None)
_CONTEXT_VARIABLE = Part(_read_variable, lambda variable, items: items and variable.set(items[0]))
_DEFAULTS = named_part(["__defaults__", "__kwdefaults__"])


def protect_logs(logs: Iterable[Store], undo: Undo, *, wholly: bool, depth: int = 2) -> list[Cell]:
    """Until `undo`, keep a replay's tensors out of logs, since a loss may be summed from those.

    Counts and messages come twice, as a logger's lines do, unless `wholly`. Returns what the logs hold.
    """
    cells: list[Cell] = []
    for owner, part in logs:
        if not wholly and isinstance(owner, CONTAINERS) and len(owner) > _LONGEST_LOG:  # type: ignore[arg-type]
            continue
        items = part.read(owner)
        undo.callback(_put_back, owner, part, items, wholly)
        values = list(_values(items))
        if (part is _CELL or isinstance(items, dict)) and any(map(_is_a_sum, values)):
            spares = [each.detach().clone() if _is_a_sum(each) else each for each in values]
            items = dict(zip(items, spares, strict=True)) if isinstance(items, dict) else spares
            part.write(owner, items)  # `+=` would write to the tensor that was there
        cells.append((owner, part, items))
        stores = ((each, part) for each in values if _may_be_a_log(each) for part in parts_of(type(each)))
        cells += protect_logs(stores, undo, wholly=wholly, depth=depth - 1) if depth else ()
    return cells


def _may_be_a_log(value: object) -> bool:
    is_own = scope_of_class(type(value)) is not None and not isinstance(value, nn.Module | Tensor)
    return is_own or isinstance(value, CONTAINERS)


def _is_a_sum(value: object) -> bool:
    return type(value) is Tensor and value.nbytes <= SMALL_BYTES


def _values(items: Any) -> Iterable[Any]:
    return items.values() if isinstance(items, dict) else items


def _put_back(owner: Any, part: Part, items: Any, wholly: bool) -> None:
    known = set(map(id, _values(items)))
    present = part.read(owner)
    added = [each for each in _values(present) if id(each) not in known]
    if (wholly and (added or len(present) != len(items))) or any(True for _ in tensors_in(added)):
        part.write(owner, items)
