"""State that lies outside objects: the globals, closures and class attributes that a program's code names.

Installed libraries' code is read only for where it calls the program's own. Their globals are machinery,
which must go on through a replay.
"""

import builtins
import inspect
import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial, partialmethod
from types import BuiltinMethodType, CellType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ckconf._torch.modules import MODULE_TABLES
from ckconf.runtime.replay.code import (
    Names,
    Use,
    all_names_in,
    function_behind,
    home_of,
    imported_by,
    is_own_function,
    is_own_module,
    names_in,
)
from ckconf.runtime.replay.containers import ATTRIBUTES, CONTAINERS, Part, keyed_part, named_part
from ckconf.runtime.replay.randomness import GENERATORS, is_shared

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
    *weakref.ProxyTypes,
)
_HARMLESS_HOOKS = ("ckconf.", "torch.nn.utils.", "torch.utils.", "torch.distributed._tools.")
_MACHINERY_HOOKS = (*_HARMLESS_HOOKS, "torch.distributed.", "torch.profiler.", "deepspeed.")
_LARGEST_REGISTRY = 256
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
    if issubclass(type(value), ModuleType) and is_own_module(value.__name__):
        names = [name for name, each in vars(value).items() if not (callable(each) or name[:2] == "__")]
        return Scope([Variable(value, named_part(names), "")], {})
    return Scope([Variable(value, CONTEXT_VARIABLE, "")], {}) if type(value) is ContextVar else None


def is_harmless_hook(hook: Any) -> bool:
    """Whether it only computes a weight or follows a module's calls, whatever rows they get."""
    return home_of(hook).startswith(_HARMLESS_HOOKS)


def scope_of_library_hook(hook: Any) -> Scope | None:
    """Its closure, and the attributes that it sets. None for torch's and DeepSpeed's, which must go on."""
    function = function_behind(hook)
    if home_of(hook).startswith(_MACHINERY_HOOKS):
        return None
    held = {"hook": hook.__self__ if type(hook) is MethodType else hook}
    variables = [Variable(held, keyed_part(["hook"]), "")]
    if type(function) is not FunctionType:
        return Scope(variables, {})
    variables += (Variable(cell, _CELL, "") for cell in function.__closure__ or ())
    return Scope(variables, {}, Names(assigned=names_in(function.__code__).assigned))


def is_own_callable(value: Any) -> bool:
    function = function_behind(value)
    return is_own_function(inspect.unwrap(function)) or scope_of_class(type(function)) is not None


def referents_of(value: Any) -> Iterable[tuple[str, Any]]:
    """What a callable or a weak reference leads to, and cannot be given another of."""
    if (kind := type(value)) in (MethodType, BuiltinMethodType):
        owner, function = value.__self__, getattr(value, "__func__", None)
        is_own = is_own_function(function) or (isinstance(owner, type) and is_own_module(owner.__module__))
        is_followed = is_own or isinstance(owner, nn.Module if function else CONTAINERS)
        is_followed |= isinstance(owner, GENERATORS) and not is_shared(owner)
        return [("__self__", owner), ("__func__", function)] * is_followed
    if kind is partial:
        return ("func", value.func), ("args", value.args), ("keywords", value.keywords)
    if kind is weakref.ref or kind in weakref.ProxyTypes:
        return [("referent", referent_of(value))]
    is_wrapper = kind in (FunctionType, CACHED_FUNCTION) and "__wrapped__" in vars(value)
    if is_wrapper and type(registry := vars(value).get("registry")) is MappingProxyType:  # `singledispatch`
        return [("registry", each) for each in registry.values()]
    return [("__wrapped__", value.__wrapped__)] if is_wrapper else ()


def referent_of(reference: Any) -> Any:
    """Of a weak reference or a proxy. None if it is dead."""
    with suppress(ReferenceError, AttributeError):
        return reference() if type(reference) is weakref.ref else reference.__repr__.__self__
    return None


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


def scope_of_class(cls: type, asked: frozenset[str] = frozenset()) -> Scope | None:
    """`asked` has the attributes that other code has named, which may be methods that it calls."""
    return _scope_of_class(cls, asked, id(vars(cls).get("forward")))


def forget_classes() -> None:
    """A program may patch a class or a library at any time."""
    _scope_of_class.cache_clear()


@lru_cache(maxsize=1024)
def _scope_of_class(cls: type, asked: frozenset[str], forward: int) -> Scope | None:
    """A new `forward` is read at once, and other changes after `forget_classes`."""
    owners = [base for base in cls.__mro__ if is_own_module(base.__module__)]
    is_module = issubclass(cls, nn.Module)
    bases = [base for base in cls.__mro__ if base not in (object, nn.Module)]
    members = [
        (name, each) for base in bases for name, member in vars(base).items() for each in _methods_in(member)
    ]
    # A module's forward says which of its methods run. Any of another object's may.
    every = {name for name, _ in members} - set(_SETTING_UP)
    own = {name for name, each in members if is_own_function(each)} & every
    wanted = {name for name in own if name[:2] == "__" or name in asked} | {"forward"} if is_module else own
    called = None
    while wanted != called:
        called = set(wanted)
        methods = [*dict.fromkeys(each for name, each in members if name in called)]
        functions = [each for each in methods if is_own_function(each)]
        libraries = [each for each in methods if type(each) is FunctionType and each not in functions]
        names = _names_in(functions)
        wanted |= every & names.attributes.union(*(all_names_in(each.__code__) for each in libraries))
        wanted |= own if "getattr" in names.variables else set()
    patches = _patches_for(libraries) if is_module else []
    if not (owners or functions or patches):
        return None
    scope = _scope_of_functions(functions)
    scope.variables.extend(patches)
    for base in owners:
        for name, member in vars(base).items():
            if not (name.startswith(("__", "_abc")) or hasattr(type(member), "__get__")):
                scope.variables.append(_variable(base, named_part([name]), name, names))
    caches = (
        each for each in methods if type(each) is CACHED_FUNCTION and is_own_function(inspect.unwrap(each))
    )
    return scope._replace(caches=tuple(caches))


def _methods_in(member: Any) -> Iterator[Any]:
    """The functions behind a member of a class, and any cache around them."""
    if issubclass(kind := type(member), property):
        yield from (*_methods_in(member.fget), *_methods_in(member.fset))
    elif issubclass(kind, staticmethod | classmethod):
        yield from _methods_in(member.__func__)
    elif issubclass(kind, partialmethod | cached_property):
        yield from _methods_in(member.func)
    elif hasattr(kind, "__get__"):
        yield from [member] * (kind in (FunctionType, CACHED_FUNCTION))
        if (inner := getattr(member, "__dict__", {}).get("__wrapped__", member)) is not member:
            yield from _methods_in(inner)


def _patches_for(functions: list[FunctionType]) -> list[Variable]:
    """The program's own functions that it has put among a library's globals, or in a registry there."""
    tables = {id(each.__globals__): each.__globals__ for each in functions}
    for function in functions:
        for name in all_names_in(function.__code__) & function.__globals__.keys():
            tables |= {id(table): table for table in _tables_in(function.__globals__[name])}
    keys = ([key for key, value in list(table.items()) if _is_patch(value)] for table in tables.values())
    return [
        Variable(table, keyed_part(own), "") for table, own in zip(tables.values(), keys, strict=True) if own
    ]


def _is_patch(value: Any) -> bool:
    return type(value) in (FunctionType, partial, MethodType) and is_own_function(function_behind(value))


def _tables_in(value: Any) -> list[dict[Any, Any]]:
    """Without asking a mapping for its values, since a lazy one would import them all."""
    if type(value) is dict or not issubclass(type(value), Mapping):
        return [value] * (type(value) is dict and len(value) <= _LARGEST_REGISTRY)
    attributes = (*getattr(value, "__dict__", {}).values(), *vars(type(value)).values())
    return [table for each in attributes if type(each) is dict for table in _tables_in(each)]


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
    for function in functions:
        _add_globals(scope, imported := imported_by(function), imported.keys(), names, set())
        undefined = names_in(function.__code__).globals - function.__globals__.keys() - vars(builtins).keys()
        for name in undefined:
            scope.variables.append(_variable(function.__globals__, keyed_part([name]), name, names))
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
