"""Finds everything mutable that a region's module and arguments reach. It knows no model's classes."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ckconf._torch import MODULE_FORWARD_HOOKS, MODULE_INTERNALS, MODULE_TABLES
from ckconf.runtime import containers
from ckconf.runtime.containers import Contents, Part
from ckconf.runtime.guard import Guard, Way
from ckconf.runtime.randomness import GENERATORS, Stream, stream_of
from ckconf.runtime.region import Region

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})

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


FROZEN = frozenset({Guard, FrozenTuple, FrozenArgument})


class Cell(NamedTuple):
    """What one part of one object held."""

    target: Any
    part: Part
    contents: Contents
    frozen_keys: list[Any]


class Found(NamedTuple):
    guard: Guard
    tensor: Tensor
    is_state: bool
    depth: int


class Walk:
    def __init__(self, region: Region) -> None:
        self.cells: list[Cell] = []
        # Most of a module's tables are empty, and are cheaper to check all at once.
        self.empty_tables: list[dict[Any, Any]] = []
        self.streams: list[tuple[Stream, Any]] = []
        self.tensors: list[Found] = []
        self.training: list[bool] = []
        self._region = region
        self._seen: dict[int, Any] = {}

    def freeze(self, value: Any, way: Way, is_state: bool, depth: int = 0) -> Any:
        """Note what `value` holds. Returns `value`, or a stand-in if it should not be kept as it is."""
        if type(value) in _ATOMS:
            return value
        known = self._seen.get(id(value))
        if known is not None:
            return known
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                raise LazyParameters
            guard = self._seen[id(value)] = Guard(self._region, value, way, is_state=is_state)
            self.tensors.append(Found(guard, value, is_state, depth))
        elif isinstance(value, nn.Module):
            self._module(value, way, depth)
        elif isinstance(value, tuple):
            self._tuple(value, way, is_state, depth)
        elif parts := containers.parts_of(type(value)):
            self._object(value, parts, way, is_state, depth)
        elif isinstance(value, GENERATORS):
            self._stream(stream_of(value))
        elif type(value) is np.ndarray and value.nbytes <= _LARGEST_ARRAY_BYTES and value.flags.writeable:
            self._stream(Stream(value.copy, partial(np.copyto, value)))
        return self._seen[id(value)]

    def _module(self, module: nn.Module, way: Way, depth: int) -> None:
        attributes = vars(module)
        self.training.append(module.training)
        for name in MODULE_FORWARD_HOOKS:
            if hooks := attributes.get(name):
                self.cells.append(Cell(hooks, containers.ORDERED_ITEMS, dict(hooks), []))
            elif hooks is not None:
                self.empty_tables.append(hooks)
        for name in MODULE_TABLES:
            table = attributes[name]
            if not isinstance(table, dict) or any(map(_is_sharded, table.values())):
                continue
            if table:
                self._cell(table, containers.parts_of(type(table))[0], way, True, depth)
            else:
                self.empty_tables.append(table)
        contents = attributes.copy()
        own = [name for name in contents if name not in MODULE_INTERNALS]
        frozen_keys = self._descend(contents, own, way, True, depth + 1)
        self.cells.append(Cell(module, containers.ATTRIBUTES, contents, frozen_keys))

    def _tuple(self, value: tuple[Any, ...], way: Way, is_state: bool, depth: int) -> None:
        items = list(value)
        if self._descend(items, range(min(len(items), _WIDEST)), way, is_state, depth + 1):
            self._seen[id(value)] = FrozenTuple(type(value), items)

    def _object(self, value: object, parts: tuple[Part, ...], way: Way, is_state: bool, depth: int) -> None:
        if depth > _DEEPEST or containers.is_shared_between_threads(value):
            return
        if not is_state and containers.can_be_rebuilt(type(value)):
            self._seen[id(value)] = FrozenArgument(value)
        for part in parts:
            self._cell(value, part, way, is_state, depth + 1)

    def _cell(self, value: object, part: Part, way: Way, is_state: bool, depth: int) -> None:
        contents = part.read(value)
        keys = list(contents) if isinstance(contents, dict) else range(len(contents))
        frozen_keys = self._descend(contents, keys[:_WIDEST], way, is_state, depth)
        self.cells.append(Cell(self._seen.get(id(value), value), part, contents, frozen_keys))

    def _descend(self, contents: Any, keys: Any, way: Way, is_state: bool, depth: int) -> list[Any]:
        frozen_keys = []
        for key in keys:
            value = contents[key]
            if type(value) not in _ATOMS:
                frozen = self.freeze(value, (way, key), is_state, depth)
                if frozen is not value:
                    contents[key] = frozen
                    frozen_keys.append(key)
        return frozen_keys

    def _stream(self, stream: Stream | None) -> None:
        if stream is not None:
            self.streams.append((stream, stream.get()))


def _is_sharded(value: object) -> bool:
    """FSDP swaps such a parameter for the whole one and back, by its own reckoning."""
    return type(value).__name__ == "DTensor"
