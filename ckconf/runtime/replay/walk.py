"""Finds the tensors, generators and containers that some values reach. It knows no model's classes."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import lru_cache, partial
from itertools import filterfalse, islice
from numbers import Number
from operator import itemgetter
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd import Function

from ckconf._torch.modules import (
    MODULE_HOOKS,
    MODULE_INTERNALS,
    MODULE_TABLES,
    REPLICATE_METHOD,
    global_hooks,
)
from ckconf._torch.settings import parametrization_cache
from ckconf.devices import RandomState
from ckconf.runtime.call import Call
from ckconf.runtime.replay import containers
from ckconf.runtime.replay.code import Names, is_own_module
from ckconf.runtime.replay.containers import ATOMS, Contents, Store, keyed_part, parts_of, values_in
from ckconf.runtime.replay.logs import is_log
from ckconf.runtime.replay.randomness import GENERATORS, stream_of
from ckconf.runtime.replay.records import FEWEST_RECORDS, Records
from ckconf.runtime.replay.scope import (
    CACHED_FUNCTION,
    FOLLOWED,
    Scope,
    Variable,
    is_own_callable,
    narrowed,
    referents_of,
    scope_of,
    scope_of_class,
    scope_of_library_hook,
)
from ckconf.runtime.tensors import is_offloaded

# A value, its `TensorPath`, whether a module holds it, and how deep it lies.
Found = tuple[Any, Hashable, bool, int]

_hooks_in, _tables_in = itemgetter(*MODULE_HOOKS), itemgetter(*MODULE_TABLES)
_UNWALKED = MODULE_INTERNALS | {"__reduce_ex__"}


class Walk:
    """Visits each value once, breadth first. A subclass says which objects to `_enter`."""

    most_items: int
    largest_array_bytes: int

    def __init__(self) -> None:
        self.contents = Contents()
        self.found: list[Found] = []  # tensors
        self.generators: list[RandomState] = []
        self.seen: set[int] = set()
        self.seen_twice: set[int] = set()
        self._pending: list[Found] = []

    def add(self, roots: Iterable[tuple[Any, Any]], *, is_state: bool = False, depth: int = 0) -> None:
        """Walk from each value, which comes with its path."""
        pending = self._pending = [(value, path, is_state, depth) for path, value in roots]
        self.contents.roots += [entry[0] for entry in pending]
        seen = self.seen
        for entry in pending:
            value = entry[0]
            if (kind := type(value)) in ATOMS:
                continue
            if id(value) in seen:
                self.seen_twice.add(id(value))
                continue
            seen.add(id(value))
            if issubclass(kind, Tensor):
                self.found.append(entry)
                self._tensor(*entry)
            elif issubclass(kind, nn.Module):
                self._module(*entry)
            elif issubclass(kind, GENERATORS):
                self.generators += filter(None, [stream_of(value)])
            elif not issubclass(kind, np.ndarray):
                self._object(*entry)
            elif value.nbytes <= self.largest_array_bytes and value.flags.writeable:
                self.contents.arrays.append((value, value.copy()))
        self._pending = []

    def _tensor(self, tensor: Tensor, path: Hashable, is_state: bool, depth: int) -> None:
        raise NotImplementedError

    def _module(self, module: nn.Module, path: Hashable, is_state: bool, depth: int) -> None:
        raise NotImplementedError

    def _object(self, value: Any, path: Hashable, is_state: bool, depth: int) -> None:
        raise NotImplementedError

    def _enter(self, value: Any, path: Hashable, is_state: bool, depth: int) -> None:
        """Note what `value` holds, and visit that at `depth`."""
        if issubclass(type(value), tuple):
            if self._queue(enumerate(value), path, is_state, depth):
                self.contents.tuples.append(value)
            return
        for part in parts_of(type(value)):
            items = part.read(value)
            self.contents.cells.append((value, part, items))
            self._queue(items.items() if isinstance(items, dict) else enumerate(items), path, is_state, depth)

    def _queue(self, items: Iterable[tuple[Any, Any]], path: Hashable, is_state: bool, depth: int) -> bool:
        entries = [
            (value, (path, key), is_state, depth)
            for key, value in islice(items, self.most_items)
            if type(value) not in ATOMS
        ]
        self._pending += entries
        return bool(entries)

    def _note_table(self, table: Any) -> dict[Any, Any]:
        """Note and return the items of a `__dict__`, or of a module's parameters, buffers or hooks."""
        items: Any
        if type(table) is dict:
            self.contents.dicts.append(table)
            self.contents.copies.append(items := table.copy())
        else:
            part = parts_of(type(table))[0] if isinstance(table, dict) else containers.FIXED_ITEMS
            self.contents.cells.append((table, part, items := part.read(table)))
        return items  # type: ignore[no-any-return]


class LazyParameters(Exception):
    """The region holds a lazy module that has yet to run."""


class CallWalk(Walk):
    """What a recomputation must find as it was. It runs in every call, so it leaves machinery alone."""

    # Limits that keep a model which refers to its trainer or its data set cheap to walk.
    most_items = 1024
    largest_array_bytes = 1 << 16
    _DEEPEST, _LONGEST_GLOBAL = 8, 256

    def __init__(self, *, in_bulk: bool) -> None:
        super().__init__()
        self.training: list[bool] = []  # of each module
        self.attributes: list[tuple[nn.Module, str, Tensor]] = []  # neither parameters nor buffers
        self.arguments: list[Any] = []  # mutable ones that can be rebuilt
        self.records: dict[int, Records] = {}  # by the id of their list
        self.logs: list[Store] = []
        self.logs_values = False  # the code that adds to a log does more than count its calls
        self.iterators: list[Any] = []
        self.caches: list[Any] = []  # functions under `lru_cache`
        self.hooks: list[Any] = []  # those that run again with forward
        self.takes_data = False
        self.minds_gradients = False  # its own code may do something else with gradients off, or in backward
        self._has_unreached_variable = False
        self._held: list[tuple[str, Any]] = []  # by modules, each with its attribute's name
        self._in_bulk, self._enters_modules = in_bulk, True
        self._names: list[Names] = []
        self._classes: set[type] = set()
        self._own_classes: dict[type, Scope] = {}
        self._asked = self._assigned = frozenset[str]()  # the attributes that the code so far has, and sets
        self.parametrizations: tuple[int, list[Any]] = 0, []  # the depth of `cached()`, and the keys in use

    @staticmethod
    def of(call: Call, *, in_bulk: bool) -> "CallWalk":
        """Its roots are the module, the arguments, global hooks and cached parametrizations."""
        walk = CallWalk(in_bulk=in_bulk)
        walk.add([("", call.module)])
        walk.add((f"input {key}", value) for key, value in (*enumerate(call.args), *call.kwargs.items()))
        if hooks := global_hooks():
            walk.add((("a hook", each) for each in filter(is_own_callable, hooks)), is_state=True)
        walk._add_library_hooks([*walk.hooks, *hooks])
        # A parameter's attributes that the code does not name may be DeepSpeed's or FSDP's.
        for weight, path, is_state, _ in list(walk.found) if walk._asked or walk._assigned else ():
            if (
                is_state
                and (type(weight) in (nn.Parameter, Tensor) or is_offloaded(weight))
                and (names := walk._assigned | (walk._asked & vars(weight).keys()))
            ):
                items: Any = (part := keyed_part(list(names))).read(vars(weight))
                walk.contents.cells.append((vars(weight), part, items))
                if items:
                    walk.add((((path, name), each) for name, each in items.items()), is_state=True)
        depth, cache = parametrization_cache()
        # The cache is keyed by module, and has the weights of all earlier regions too.
        keys = [key for key in cache if key[0] in walk.seen]
        if keys:
            walk.add((("a cached parametrization", cache[key]) for key in keys), is_state=True)
        walk.parametrizations = depth, keys
        return walk

    def _add_library_hooks(self, hooks: list[Any]) -> None:
        """They run again too. Only what lies near is noted, as one may lead to a whole model or trainer."""
        self._enters_modules, roots = False, len(self.contents.roots)
        for scope in filter(None, map(scope_of_library_hook, filterfalse(is_own_callable, hooks))):
            self._assigned |= scope.names.assigned
            cells = [(owner, part, part.read(owner)) for owner, part, *_ in scope.variables]
            self.contents.cells += cells
            near = (("a hook", each) for _, _, items in cells for each in values_in(items))
            self.add(near, is_state=True, depth=self._DEEPEST - 3)
        self._enters_modules = True
        del self.contents.roots[roots:]

    @property
    def named(self) -> set[str]:
        """The attributes and variables that the program's own code has."""
        return {name for names in self._names for name in names.attributes | names.variables}

    @property
    def calls_unreached(self) -> bool:
        """Whether its code has a method of a queue, a logger or the like."""
        entered = {name for names in self._names for name, (kind, _) in names.uses if kind == "attribute"}
        for name, value in self._held:
            if name in self._asked and (owner := _owner_of(value)) is not value and _is_unreached(owner):
                return True
            if name in entered and _is_unreached(value):
                return True
        # A generator's state leaves out how many children it has spawned.
        return self._has_unreached_variable or (bool(self.generators) and self.names_any("spawn"))

    def names_any(self, *attributes: str) -> bool:
        """Whether the program's own code has one of these."""
        return not self._asked.isdisjoint(attributes)

    def _tensor(self, tensor: Tensor, path: Hashable, is_state: bool, depth: int) -> None:
        if (kind := type(tensor)) is not nn.Parameter and kind is not Tensor:
            if nn.parameter.is_lazy(tensor):
                raise LazyParameters
            if is_state and issubclass(kind, nn.Parameter):  # an 8-bit weight hands its scales to its layer
                self._note_table(vars(tensor))

    def _module(self, module: nn.Module, path: Hashable, is_state: bool, depth: int) -> None:
        """Most of a walk is submodules and parameters, so this takes those itself."""
        if not self._enters_modules:
            self.seen.discard(id(module))
            return
        modules, seen, found, pending = [(module, path)], self.seen, self.found, self._pending
        dicts: list[dict[str, Any]] = []
        for module, path in modules:
            dicts.append(attributes := vars(module))
            self.training.append(module.training)
            if type(module) not in self._classes:
                self._class(type(module), path, depth)
            if "training" not in attributes:  # a TorchScript module keeps it in C++
                self.generators.append(
                    RandomState(partial(getattr, module, "training"), partial(setattr, module, "training"))
                )
            self.contents.empty += (
                self._note_hooks(hooks, path, depth) if any(hooks := _hooks_in(attributes)) else hooks
            )
            for table in _tables_in(attributes):
                if type(table) is dict and not table:
                    self.contents.empty.append(table)
                elif not _has_sharded(table):
                    dicts.append(table) if type(table) is dict else self._note_table(table)
                    for key, value in table.items():
                        if type(value) is nn.Parameter and id(value) not in seen:
                            found.append((value, (path, key), True, depth))
                        elif isinstance(value, nn.Module) and id(value) not in seen:
                            modules.append((value, (path, key)))
                        else:
                            pending.append((value, (path, key), True, depth))
                            continue
                        seen.add(id(value))
            for name in filterfalse(_UNWALKED.__contains__, attributes):
                if (kind := type(value := attributes[name])) not in ATOMS:
                    if (
                        name == REPLICATE_METHOD
                    ):  # it leads to ckconf's wrapper, and to any `forward` under that
                        value, name = value.wrapper.shadowed, "forward"
                    pending.append((value, (path, name), True, depth + 1))
                    if issubclass(kind, Tensor):
                        self.attributes.append((module, name, value))
                    else:
                        self._held.append((name, value))
        self.contents.dicts += dicts
        self.contents.copies += map(dict.copy, dicts)

    def _note_hooks(self, tables: Iterable[Any], path: Hashable, depth: int) -> list[Any]:
        """Returns the tables that are empty. The region's own hooks do not run again."""
        for table in filter(None, tables):
            hooks = [each for each in self._note_table(table).values() if path and callable(each)]
            self.hooks += hooks
            self._queue((("a hook", each) for each in filter(is_own_callable, hooks)), path, True, depth + 1)
        return list(filterfalse(None, tables))

    def _object(self, value: Any, path: Hashable, is_state: bool, depth: int) -> None:
        if not issubclass(kind := type(value), tuple):
            if depth > self._DEEPEST:
                return
            if is_state and kind in (dict, list, set) and (kind is dict or not value):  # these go in bulk
                self.contents.empty += () if value else [value]
                self._queue(self._note_table(value).items() if value else (), path, True, depth + 1)
                return
            if not _is_ordinary(kind):
                return self._follow(value, path, depth)
            if _is_shared_between_threads(value):
                return
            if kind not in self._classes:
                self._class(kind, path, depth)
            if not is_state:
                is_long = self._in_bulk and kind is list and FEWEST_RECORDS <= len(value) <= self.most_items
                is_flat = is_long and all(map(_is_record, set(map(type, value))))
                if is_flat and (records := Records.of(value, path)):
                    self.records[id(value)] = records
                    return
                if containers.can_be_rebuilt(kind):
                    self.arguments.append(value)
        self._enter(value, path, is_state, depth + 1)

    def _class(self, cls: type, path: Hashable, depth: int) -> None:
        self._classes.add(cls)
        known = self._own_classes.get(cls)
        if (scope := scope_of_class(cls, self._asked)) is not None and (
            known is None or scope.names != known.names
        ):
            self._own_classes[cls] = scope
            self.minds_gradients |= issubclass(cls, Function)
            self._note_scope(scope, path, depth)

    def _follow(self, value: Any, path: Hashable, depth: int) -> None:
        """For what has no contents of its own to note, such as a function."""
        if not issubclass(kind := type(value), FOLLOWED):
            if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__"):
                self.iterators.append(value)
        elif issubclass(kind, type):
            if value not in self._classes:
                self._class(value, path, depth)
        else:
            self.caches += [value] * (kind is CACHED_FUNCTION)
            self._note_scope(scope_of(value), path, depth)
            self._queue(referents_of(value), path, True, depth + 1)

    def _note_scope(self, scope: Scope | None, path: Hashable, depth: int) -> None:
        if scope is not None:
            self._names.append(scope.names)
            self.caches += scope.caches
            self.takes_data |= scope.names.takes_data
            self.minds_gradients |= scope.names.minds_gradients
            if (
                not scope.names.attributes <= self._asked
            ):  # it may call methods of a class that was met before
                self._asked |= scope.names.attributes
                for cls in list(self._own_classes):
                    self._class(cls, path, depth)
            self._assigned |= scope.names.assigned
            for variable in scope.variables:
                self._variable(variable, scope, path, depth + 1)

    def _variable(self, variable: Variable, scope: Scope, path: Hashable, depth: int) -> None:
        owner, part, name, is_read, is_summed, is_updated = variable
        items, uses = part.read(owner), scope.uses.get(name, ())
        is_read |= is_updated and not all(isinstance(each, Counter | set) for each in values_in(items))
        if not is_read and all(is_log(each, is_summed=is_summed) for each in values_in(items)):
            self.logs.append((owner, part))
            self.logs_values |= scope.names.keeps_statistics or bool(scope.names.summed - {name, "update"})
            return
        self.contents.cells.append((owner, part, items))
        longest = self.most_items if scope.names.keeps_statistics else self._LONGEST_GLOBAL
        for value in (each for each in values_in(items) if type(each) not in ATOMS):
            if depth < self._DEEPEST and (inner := narrowed(value, uses)) is not None:
                for each in inner:
                    self._variable(each, scope, (path, name), depth + 1)
            elif type(value) in containers.CONTAINERS and len(value) > longest:
                self.logs += [(owner, part)] * (type(value) is list)  # or a data set
                self._has_unreached_variable |= any(kind == "attribute" for kind, _ in uses)
            else:
                self._has_unreached_variable |= _is_unreached(value) and any(
                    kind == "attribute" for kind, _ in uses
                )
                self._pending.append((value, (path, name) if name else path, True, depth))


# Machinery, which keeps running through a recomputation: rolling back FSDP's or a logger's state breaks it.
_MACHINERY = (sys.stdlib_module_names | {"torch", "numpy", "triton", "ckconf", "pybind11_builtins"}) - {
    "__main__",
    "abc",
    "argparse",
    "collections",
    "types",  # where classes made by make_dataclass or types.new_class claim to come from
    "typing",
    "weakref",
    "_weakrefset",
}
_PLAIN = ("torch.distributions.", "torch.quasirandom", "torch.utils.weak", "torch.ao.pruning")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_CONSTANTS = (tuple, frozenset, range, slice, Enum, Number, np.generic, re.Pattern)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)


def _has_ordinary_state(cls: type) -> bool:
    """False for classes whose state is hidden, or is none of the model's. The program's own never is."""
    is_own = is_own_module(cls.__module__) and not issubclass(cls, (Enum, *_LOCKS))
    machinery = {"pybind11_builtins"} if is_own else _MACHINERY
    return bool(parts_of(cls)) and all(
        base in containers.BASES
        or (
            base.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE  # it is written in Python
            and (
                (home := base.__module__ or "").partition(".")[0] not in machinery or home.startswith(_PLAIN)
            )
        )
        for base in cls.__mro__
    )


_is_ordinary: Callable[[type], bool] = lru_cache(maxsize=1024)(_has_ordinary_state)


def _owner_of(value: Any) -> Any:
    """Of a bound method. Anything else is its own."""
    value = value.func if type(value) is partial else value
    return value.__self__ if type(value) in (MethodType, BuiltinMethodType, MethodWrapperType) else value


def _is_unreached(value: Any) -> bool:
    if type(value) in ATOMS or isinstance(
        value, (*FOLLOWED, *GENERATORS, *_CONSTANTS, Tensor, nn.Module, np.ndarray)
    ):
        return False
    return not _is_ordinary(type(value)) or _is_shared_between_threads(value)


def _is_record(cls: type) -> bool:
    has_only_attributes = _is_ordinary(cls) and parts_of(cls) == (containers.ATTRIBUTES,)
    return has_only_attributes and containers.can_be_rebuilt(cls) and bool(cls.__weakrefoffset__)


def _is_shared_between_threads(instance: object) -> bool:
    kinds = set(map(type, getattr(instance, "__dict__", {}).values())) - ATOMS
    return any(issubclass(kind, _LOCKS) for kind in kinds)


def _has_sharded(table: Any) -> bool:
    """Whether a table holds a DTensor. FSDP swaps those in and out itself, so they must be left alone."""
    for _, value in table.items():  # noqa: SIM110 (twice as quick as `any`)
        if type(value).__name__ == "DTensor":
            return True
    return False
