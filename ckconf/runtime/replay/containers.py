"""Reads and writes the contents of any mutable Python object, so that it can be rolled back."""

import copyreg
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, compress
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})

Items = dict[Any, Any] | list[Any]


class Part(NamedTuple):
    """One store of an object's: its items, its attributes or its slots."""

    read: Callable[[Any], Items]
    write: Callable[[Any, Any], None]


Store = tuple[Any, Part]  # an object, and one of its parts
Cell = tuple[Any, Part, Items]  # an object, one of its parts, and what that held


def _items_part(base: Any, read: Callable[[Any], Items], add: Callable[[Any, Any], object]) -> Part:
    # Through the base class, since subclasses such as ModelOutput forbid or redefine these methods.
    def write(target: Any, items: Items) -> None:
        base.clear(target)
        add(target, items)

    return Part(read, write)


def _add_in_order(target: OrderedDict[Any, Any], items: dict[Any, Any]) -> None:
    for key, value in items.items():
        OrderedDict.__setitem__(target, key, value)


def _write_dict(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    # Never empty, not even for a moment: another thread may be reading a module's attributes.
    for key in target.keys() - items.keys():
        del target[key]
    target.update(items)
    if not all(map(is_, target, items)):
        for key in items:
            target[key] = target.pop(key)


def _assign_items(table: Any, items: dict[str, Any]) -> None:
    for key, value in items.items():
        table[key] = value


def values_in(items: Any) -> Iterable[Any]:
    return items.values() if isinstance(items, dict) else items  # type: ignore[no-any-return]


def keyed_part(keys: list[Any]) -> Part:
    """Some of a dict's items. The others may be another thread's."""

    def write(target: dict[Any, Any], items: dict[Any, Any]) -> None:
        for key in target.keys() & set(keys) - items.keys():
            del target[key]
        target.update(items)

    return Part(lambda target: {key: target[key] for key in keys if key in target}, write)


def named_part(names: list[str]) -> Part:
    """Some attributes: an object's slots, or the variables of a class or a Python module."""

    def write(target: object, items: dict[str, Any]) -> None:
        base: Any = type if isinstance(target, type) else object  # a frozen dataclass forbids `setattr`
        for name in names:
            if name in items and getattr(target, name, items) is not items[name]:
                base.__setattr__(target, name, items[name])
            elif name not in items and hasattr(target, name):
                base.__delattr__(target, name)

    return Part(
        lambda target: {name: getattr(target, name) for name in names if hasattr(target, name)}, write
    )


_ITEMS: dict[type, Part] = {
    OrderedDict: _items_part(OrderedDict, lambda target: dict(OrderedDict.items(target)), _add_in_order),
    dict: _items_part(dict, lambda target: dict(dict.items(target)), dict.update),
    list: _items_part(list, list.copy, list.extend),
    deque: _items_part(deque, list, deque.extend),
    set: _items_part(set, list, set.update),
}
CONTAINERS = tuple(_ITEMS)
BASES = (*CONTAINERS, defaultdict, SimpleNamespace, threading.local, object)
ATTRIBUTES = Part(lambda target: vars(target).copy(), lambda target, items: _write_dict(vars(target), items))
_TABLE = Part(dict.copy, _write_dict)
# For a TorchScript module's parameters, buffers and submodules, which are in no dict.
FIXED_ITEMS = Part(lambda table: dict(table.items()), _assign_items)


def _parts_of(cls: type) -> tuple[Part, ...]:
    parts = [_ITEMS[base] for base in cls.__mro__ if base in _ITEMS][:1]
    if cls.__dictoffset__ or any("__dict__" in vars(base) or base is threading.local for base in cls.__mro__):
        parts.append(ATTRIBUTES)
    slots = copyreg._slotnames(cls) + ["default_factory"] * issubclass(cls, defaultdict)  # type: ignore[attr-defined]
    return (*parts, named_part(slots)) if slots else tuple(parts)


parts_of: Callable[[type], tuple[Part, ...]] = lru_cache(maxsize=1024)(_parts_of)


def can_be_rebuilt(cls: type) -> bool:
    """Whether an empty instance, filled through its parts, is as good as the original."""
    return not hasattr(cls, "__del__") and not issubclass(cls, deque)


@dataclass(slots=True)
class Contents:
    """What some containers and objects held at one moment. Tensors' values are not part of it."""

    roots: list[Any] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    tuples: list[tuple[Any, ...]] = field(default_factory=list)
    arrays: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    # A module is a dozen dicts, most of them empty. These lists let them be compared with no loop in Python.
    dicts: list[dict[Any, Any]] = field(default_factory=list)
    copies: list[dict[Any, Any]] = field(default_factory=list)
    empty: list[Any] = field(default_factory=list)

    def now(self, copies: list[dict[Any, Any]] | None = None) -> "Contents":
        """What the same containers hold at present."""
        filled = [(table, parts_of(type(table))[0], None) for table in filter(None, self.empty)]
        return Contents(
            cells=[(target, part, part.read(target)) for target, part, _ in (*self.cells, *filled)],
            arrays=[(array, array.copy()) for array, _ in self.arrays],
            dicts=self.dicts,
            copies=copies or list(map(dict.copy, self.dicts)),
            empty=[table for table in self.empty if not table] if filled else self.empty,
        )

    def put_in_place(self, later: Callable[[Callable[[], None]], None]) -> None:
        """`put_back`, after handing `later` the call that brings the present back."""
        is_same = _identical_dicts(self.dicts, self.copies)  # as in most calls, and then they need no copy
        later(self.now(self.copies if is_same else None).put_back)
        self.put_back(with_dicts=not is_same)

    def put_back(self, *, with_dicts: bool = True) -> None:
        """Give each container these contents, writing only to those that differ."""
        for table in filter(None, self.empty):
            table.clear()
        if with_dicts and not _identical_dicts(self.dicts, self.copies):
            for target, items in zip(self.dicts, self.copies, strict=True):
                if not identical(target, items):
                    _write_dict(target, items)
        for target, part, contents in self.cells:
            if not identical(part.read(target), contents):
                part.write(target, contents)
        for array, values in self.arrays:
            np.copyto(array, values)

    def assignments(self) -> list[tuple[dict[str, Any], str, Any]] | None:
        """The attributes of modules that have since been set to constants. None if more has changed."""
        changed = [cell for cell in self.cells if not identical(cell[1].read(cell[0]), cell[2])]
        if any(self.empty) or any(part is not _TABLE for _, part, _ in changed):
            return None
        if any(array.tobytes() != values.tobytes() for array, values in self.arrays):
            return None
        found, tables = [], [(target, old) for target, _, old in changed]
        if not _identical_dicts(self.dicts, self.copies):
            tables += zip(self.dicts, self.copies, strict=True)
        for target, old in cast(list[tuple[dict[str, Any], dict[str, Any]]], tables):
            for name in () if identical(target, old) else target.keys() | old.keys():
                if (value := target.get(name, old)) is not (earlier := old.get(name, old)):
                    if type(value) not in ATOMS:
                        return None
                    found += [(target, name, value)] * (type(value) is not type(earlier) or value != earlier)
        return found

    def substituted(self, others: dict[int, Any], *, in_dicts: bool = True) -> "Contents":
        """A copy with `others[id(value)]` in place of each such value or container, also inside tuples.

        `in_dicts=False` saves time where `dicts` are known to hold none of them.
        """
        tuples = [_substituted_tuple(each, others) for each in self.tuples]
        others = others | {
            id(old): new for old, new in zip(self.tuples, tuples, strict=True) if new is not old
        }
        cells, dicts, copies = self.cells, self.dicts, self.copies
        if in_dicts:  # those that hold any become cells, so that the rest can still be compared in bulk
            is_plain = [others.keys().isdisjoint(map(id, items.values())) for items in copies]
            cells = cells + [
                (t, _TABLE, items)
                for t, items, plain in zip(dicts, copies, is_plain, strict=True)
                if not plain
            ]
            dicts, copies = list(compress(dicts, is_plain)), list(compress(copies, is_plain))
        cells = [
            (others.get(id(target), target), part, _substituted_items(items, others))
            for target, part, items in cells
        ]
        roots = [others.get(id(root), root) for root in self.roots]
        return Contents(roots, cells, tuples, self.arrays, dicts, copies, self.empty)


def _values(dicts: list[dict[Any, Any]]) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, dicts))


def _identical_dicts(left: list[dict[Any, Any]], right: list[dict[Any, Any]]) -> bool:
    return (
        list(map(len, left)) == list(map(len, right))
        and all(map(is_, _values(left), _values(right)))
        and all(map(is_, chain(*left), chain(*right)))
    )


def identical(left: Any, right: Any) -> bool:
    if len(left) != len(right) or not all(map(is_, left, right)):
        return False
    return type(left) is list or all(map(is_, left.values(), right.values()))


def _substituted_items(items: Items, others: dict[int, Any]) -> Items:
    if isinstance(items, list):
        return list(map(others.get, map(id, items), items))
    if others.keys().isdisjoint(map(id, items.values())):
        return items
    return {key: others.get(id(value), value) for key, value in items.items()}


def _substituted_tuple(value: tuple[Any, ...], others: dict[int, Any]) -> tuple[Any, ...]:
    items = [
        _substituted_tuple(item, others) if issubclass(type(item), tuple) else others.get(id(item), item)
        for item in value
    ]
    if all(map(is_, items, value)):
        return value
    cls = type(value)
    return cls(items) if hasattr(cls, "n_sequence_fields") else tuple.__new__(cls, items)  # as topk returns
