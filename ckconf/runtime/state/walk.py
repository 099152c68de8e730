"""Finds everything mutable that a region's module and arguments reach. It knows no model's classes."""

import weakref
from functools import lru_cache, partial
from itertools import filterfalse
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor, nn

from ckconf._torch.modules import MODULE_HOOKS, MODULE_INTERNALS, MODULE_TABLES
from ckconf.devices import RandomState
from ckconf.runtime.region import Region
from ckconf.runtime.state import containers
from ckconf.runtime.state.containers import ATOMS, Contents, Part
from ckconf.runtime.state.guard import Guard, TensorPath
from ckconf.runtime.state.probe import SMALL_BYTES
from ckconf.runtime.state.randomness import GENERATORS, stream_of
from ckconf.runtime.state.records import FEWEST_RECORDS, Records
from ckconf.runtime.state.replaced import TensorAttribute
from ckconf.runtime.tensors import is_parameter_itself, is_strided

_hooks_of, _tables_of = itemgetter(*MODULE_HOOKS), itemgetter(*MODULE_TABLES)

# Limits that keep a model which refers to its trainer or its data set cheap to walk.
_DEEPEST = 8
_WIDEST = 1024
_LARGEST_ARRAY_BYTES = 1 << 16


class LazyParameters(Exception):
    """The region holds a lazy module that has yet to run."""


class FrozenTuple:
    """A tuple with something in it that needs thawing."""

    __slots__ = ("cls", "items")

    def __init__(self, cls: type, items: list[Any]) -> None:
        self.cls = cls
        self.items = items


class FrozenArgument:
    """A mutable argument. It may come to hold the region's own graph, so a strong reference would leak."""

    __slots__ = ("cls", "original")

    def __init__(self, target: object) -> None:
        self.cls = type(target)
        self.original = weakref.ref(target) if self.cls.__weakrefoffset__ else None


FROZEN = frozenset({Guard, FrozenTuple, FrozenArgument, Records})


# What one part of one object held: the object, the part, its contents, and the keys that need thawing.
Cell = tuple[Any, Part, Contents, list[Any]]
# A tensor's guard, the tensor, whether it belongs to a module or an argument, and how deep it lay.
Found = tuple[Guard, Tensor, bool, int]


class Walk:
    def __init__(self, region: Region, *, guard_parameters: bool, in_bulk: bool) -> None:
        self.cells: list[Cell] = []
        # Most of a module's tables are empty, and are cheaper to check all at once.
        self.empty_tables: list[dict[Any, Any]] = []
        self.streams: list[tuple[RandomState, Any]] = []
        self.tensors: list[Found] = []
        self.unguarded: list[tuple[Tensor, TensorPath]] = []  # parameters
        # Which modules are training, and which tensors of theirs are trainable.
        self.situation: list[bool] = []
        self._in_bulk = in_bulk
        self._attributes: list[tuple[nn.Module, str, Tensor, Guard]] = []
        self._met_again: set[int] = set()
        self._guard_parameters = guard_parameters
        self._region = region
        self._seen: dict[int, Any] = {}

    def has_met(self, identity: int) -> bool:
        return identity in self._seen

    def tensor_attributes(self) -> list[TensorAttribute]:
        """The modules' large tensors that are neither parameters nor buffers, and have one name each."""
        return [
            TensorAttribute(module, name, tensor, guard)
            for module, name, tensor, guard in self._attributes
            if id(tensor) not in self._met_again
            and is_strided(tensor)
            and tensor.nbytes > SMALL_BYTES
            and not (is_parameter_itself(tensor) or (tensor.is_leaf and tensor.requires_grad))
        ]

    def freeze(self, value: Any, path: TensorPath, is_state: bool, depth: int = 0) -> Any:
        """Note what `value` holds. Returns `value`, or a stand-in if it should not be kept as it is."""
        kind = type(value)
        if kind in ATOMS:
            return value
        known = self._seen.get(id(value))
        if known is not None:
            self._met_again.add(id(value))
            return known
        self._seen[id(value)] = value
        if kind is nn.Parameter and is_state and not self._guard_parameters:
            self.situation.append(value.requires_grad)
            self.unguarded.append((value, path))
            return value
        if isinstance(value, Tensor):
            if kind is not Tensor and nn.parameter.is_lazy(value):
                raise LazyParameters
            guard = self._seen[id(value)] = Guard(self._region, value, path, is_state)
            self.tensors.append((guard, value, is_state, depth))
            if is_state:
                self.situation.append(guard.needs_grad)
                if issubclass(kind, nn.Parameter):  # an 8-bit weight hands its scales to its layer
                    self.cells.append((value, containers.ATTRIBUTES, vars(value).copy(), []))
        elif isinstance(value, nn.Module):
            self._module(value, path, depth)
        elif isinstance(value, tuple):
            self._tuple(value, path, is_state, depth)
        elif kind is list and not is_state and (records := self._records(value, path, depth)):
            self._seen[id(value)] = records
        elif parts := containers.parts_of(type(value)):
            self._object(value, parts, path, is_state, depth)
        elif isinstance(value, GENERATORS):
            self._stream(stream_of(value))
        elif type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY_BYTES and value.flags.writeable:
            self._stream(RandomState(value.copy, partial(np.copyto, value)))
        return self._seen[id(value)]

    def _module(self, module: nn.Module, path: TensorPath, depth: int) -> None:
        contents = vars(module).copy()
        self.situation.append(module.training)
        if "training" not in contents:  # a TorchScript module keeps it in C++
            self._stream(RandomState(lambda: module.training, partial(setattr, module, "training")))
        hooks, tables = _hooks_of(contents), _tables_of(contents)
        self.empty_tables += filterfalse(None, hooks + tables if "training" in contents else hooks)
        for table in filter(None, hooks):
            self.cells.append((table, containers.items_part(table), dict(table), []))
        for table in filter(None, tables):
            items = dict(table.items())
            if not any(map(_is_sharded, map(type, items.values()))):
                frozen_keys = self._descend(items, items, path, True, depth)
                self.cells.append((table, containers.items_part(table), items, frozen_keys))
        own = [
            name
            for name in filterfalse(MODULE_INTERNALS.__contains__, contents)
            if type(value := contents[name]) not in ATOMS
            and not (type(value) is tuple and ATOMS.issuperset(map(type, value)))
        ]
        frozen_keys = self._descend(contents, own, path, True, depth + 1) if own else own
        for name in frozen_keys:
            if type(contents[name]) is Guard:
                self._attributes.append((module, name, vars(module)[name], contents[name]))
        self.cells.append((module, containers.ATTRIBUTES, contents, frozen_keys))

    def _records(self, items: list[Any], path: TensorPath, depth: int) -> Records | None:
        is_long = FEWEST_RECORDS <= len(items) <= _WIDEST
        return Records.of(items, path) if self._in_bulk and is_long and depth < _DEEPEST else None

    def _tuple(self, value: tuple[Any, ...], path: TensorPath, is_state: bool, depth: int) -> None:
        items = list(value)
        if self._descend(items, range(min(len(items), _WIDEST)), path, is_state, depth + 1):
            self._seen[id(value)] = FrozenTuple(type(value), items)

    def _object(
        self, value: object, parts: tuple[Part, ...], path: TensorPath, is_state: bool, depth: int
    ) -> None:
        if depth > _DEEPEST or containers.is_shared_between_threads(value):
            return
        if not is_state and containers.can_be_rebuilt(type(value)):
            self._seen[id(value)] = FrozenArgument(value)
        for part in parts:
            self._cell(value, part, path, is_state, depth + 1)

    def _cell(self, value: object, part: Part, path: TensorPath, is_state: bool, depth: int) -> None:
        contents = part.read(value)
        keys = list(contents) if isinstance(contents, dict) else range(len(contents))
        frozen_keys = self._descend(contents, keys[:_WIDEST], path, is_state, depth)
        self.cells.append((self._seen.get(id(value), value), part, contents, frozen_keys))

    def _descend(self, contents: Any, keys: Any, path: TensorPath, is_state: bool, depth: int) -> list[Any]:
        frozen_keys = []
        for key in keys:
            if type(value := contents[key]) not in ATOMS:
                frozen = self.freeze(value, (path, key), is_state, depth)
                if frozen is not value:
                    contents[key] = frozen
                    frozen_keys.append(key)
        return frozen_keys

    def _stream(self, stream: RandomState | None) -> None:
        if stream is not None:
            self.streams.append((stream, stream.get()))


@lru_cache(maxsize=1024)
def _is_sharded(kind: type) -> bool:
    """FSDP swaps such a parameter for the whole one and back, by its own reckoning."""
    return kind.__name__ == "DTensor"
