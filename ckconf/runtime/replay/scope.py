"""State that lies outside objects: the globals, closures and class attributes that a program's code names.

Installed libraries' code is not read. Their globals are machinery, which must go on through a replay.
"""

import inspect
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckconf._torch.modules import MODULE_TABLES
from ckconf.runtime.replay.code import Names, Use, is_own_function, is_own_module, names_in
from ckconf.runtime.replay.containers import ATTRIBUTES, CONTAINERS, Part, keyed_part, named_part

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
_HARMLESS_HOOKS = ("ckconf.", "torch.nn.utils.", "torch.utils.", "torch.distributed._tools.")
_SETTING_UP = ("__init__", "__post_init__", "__new__", "__repr__", "__init_subclass__", "__setstate__")


class Variable(NamedTuple):
    owner: Any
    part: Part
    name: str
    is_read: bool = True  # else the code only adds to it
    is_summed: bool = False
    is_updated: bool = False


class Scope(NamedTuple):
    variables: list[Variable]
    uses: dict[Any, set[Use]]  # by name or key: what the code takes of such a value
    names: Names = Names()
    caches: tuple[Any, ...] = ()  # the methods under `lru_cache`


def scope_of(value: Any) -> Scope | None:
    """The variables of a function or a Python module, where it is the program's own."""
    if is_own_function(value):
        return _scope_of_functions([value])
    if isinstance(value, ModuleType) and is_own_module(value.__name__):
        names = [name for name, each in vars(value).items() if not (callable(each) or name[:2] == "__")]
        return Scope([Variable(value, named_part(names), "")], {})
    return Scope([Variable(value, CONTEXT_VARIABLE, "")], {}) if type(value) is ContextVar else None


def function_behind(value: Any) -> Any:
    """The function that a partial or a bound method calls. Any other callable is its own."""
    while isinstance(value, partial | MethodType):
        value = value.func if isinstance(value, partial) else value.__func__
    return value


def is_harmless_hook(hook: Any) -> bool:
    """Whether it only computes a weight or follows a module's calls, whatever rows they get."""
    return (getattr(function_behind(hook), "__module__", None) or "").startswith(_HARMLESS_HOOKS)


def is_own_callable(value: Any) -> bool:
    function = function_behind(value)
    return is_own_function(inspect.unwrap(function)) or scope_of_class(type(function)) is not None


def referents_of(value: Any) -> Iterable[tuple[str, Any]]:
    """What a callable or a weak reference leads to, and cannot be given another of."""
    if (kind := type(value)) in (MethodType, BuiltinMethodType):
        owner, function = value.__self__, getattr(value, "__func__", None)
        is_own = is_own_function(function) or (isinstance(owner, type) and is_own_module(owner.__module__))
        is_followed = is_own or isinstance(owner, nn.Module if function else CONTAINERS)
        return [("__self__", owner), ("__func__", function)] * is_followed
    if kind is partial:
        return ("func", value.func), ("args", value.args), ("keywords", value.keywords)
    if kind is weakref.ref:
        return [("referent", value())]
    is_wrapper = kind in (FunctionType, CACHED_FUNCTION) and "__wrapped__" in vars(value)
    return [("__wrapped__", value.__wrapped__)] if is_wrapper else ()


def narrowed(value: Any, uses: Collection[Use]) -> list[Variable] | None:
    """The attributes or items of `value` that code takes, as `scale` of `args.scale`. None if it needs all.

    The rest may be large, or may belong to the training loop or another thread.
    """
    tables = [getattr(value, "__dict__", None)]
    tables += map(vars(value).get, MODULE_TABLES) if isinstance(value, nn.Module) else ()
    found = []
    for kind, key in uses:
        holders = {"attribute": tables, "item": [value]}.get(kind, [])
        table = next((each for each in holders if type(each) is dict and key in each), None)
        if table is None or isinstance(value, (*FOLLOWED, Tensor)):
            return None
        found.append(Variable(table, keyed_part([key]), key))
    return found or None


def _scope_of_class(cls: type, asked: frozenset[str] = frozenset()) -> Scope | None:
    """`asked` has the attributes that other code has named, which may be methods that it calls."""
    owners = [base for base in cls.__mro__ if is_own_module(base.__module__)]
    if not owners:
        return None
    members = [(name, member) for base in owners for name, member in vars(base).items()]
    # A module's forward says which of its methods run. Any of another object's may.
    every = {name for name, _ in members} - set(_SETTING_UP)
    wanted = {name for name in every if name[:2] == "__" or name in asked or name == "forward"}
    wanted, called = wanted if issubclass(cls, nn.Module) else every, None
    while wanted != called:
        called = set(wanted)
        methods = [each for name, member in members if name in called for each in _methods_in(member)]
        functions = [*filter(is_own_function, dict.fromkeys([*methods, *map(inspect.unwrap, methods)]))]
        names = _names_in(functions)
        wanted = every if "getattr" in names.variables else wanted | (every & names.attributes)
    scope = _scope_of_functions(functions)
    for base in owners:
        for name, member in vars(base).items():
            if not (name.startswith(("__", "_abc")) or hasattr(type(member), "__get__")):
                scope.variables.append(_variable(base, named_part([name]), name, names))
    return scope._replace(caches=tuple(each for each in methods if type(each) is CACHED_FUNCTION))


scope_of_class: Callable[..., Scope | None] = lru_cache(maxsize=1024)(_scope_of_class)


def _methods_in(member: Any) -> Iterator[Any]:
    if isinstance(member, property):
        yield from (*_methods_in(member.fget), *_methods_in(member.fset))
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if type(member) in (FunctionType, CACHED_FUNCTION):
        yield member


def _names_in(functions: Iterable[Any]) -> Names:
    names = Names()
    for function in functions:
        names |= names_in(function.__code__)
    return names


def _scope_of_functions(functions: list[Any]) -> Scope:
    names = _names_in(functions)
    scope = Scope([], {}, names)
    for name, use in names.uses:
        scope.uses.setdefault(name, set()).add(use)
    for namespace in {id(each.__globals__): each.__globals__ for each in functions}.values():
        _add_globals(scope, namespace, names.variables, names, set())
    imported = {name: sys.modules[name] for name in names.imported if name in sys.modules}
    _add_globals(scope, imported, names.imported, names, set())
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope.variables.extend(_variable(cell, _CELL, name, names) for name, cell in cells)
        parts = [_DEFAULTS, ATTRIBUTES] if vars(function) else [_DEFAULTS]
        scope.variables.extend(Variable(function, part, "") for part in parts)
    return scope


def _add_globals(scope: Scope, namespace: dict[str, Any], wanted: Any, names: Names, seen: set[str]) -> None:
    """Of a Python module that is named, as in `settings.scale`, it adds the attributes that the code has."""
    for name in sorted(wanted & namespace.keys()):
        if not isinstance(value := namespace[name], ModuleType):
            scope.variables.append(_variable(namespace, keyed_part([name]), name, names))
        elif value is os and not names.attributes.isdisjoint(("environ", "getenv")):
            scope.variables.append(Variable(os.environ, named_part(["_data"]), ""))
        elif is_own_module(value.__name__) and value.__name__ not in seen:
            _add_globals(scope, vars(value), names.attributes, names, seen | {value.__name__})


def _variable(owner: Any, part: Part, name: str, names: Names) -> Variable:
    is_read = name in names.read or name not in names.variables | names.attributes
    return Variable(owner, part, name, is_read, name in names.summed, name in names.updated)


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
CONTEXT_VARIABLE = Part(_read_variable, lambda variable, items: items and variable.set(items[0]))
_DEFAULTS = named_part(["__defaults__", "__kwdefaults__"])
