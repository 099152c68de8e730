"""Reads and writes the contents of any mutable Python object, so that it can be rolled back."""

import copyreg
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})

Contents = dict[Any, Any] | list[Any]


class Part(NamedTuple):
    """One store of an object's: its items, its attributes or its slots."""

    read: Callable[[Any], Contents]
    write: Callable[[Any, Any], None]


def _items_part(base: Any, read: Callable[[Any], Contents], add: Callable[[Any, Any], object]) -> Part:
    # Through the base class, since subclasses such as ModelOutput forbid or redefine these methods.
    def write(target: Any, contents: Contents) -> None:
        base.clear(target)
        add(target, contents)

    return Part(read, write)


def _add_in_order(target: OrderedDict[Any, Any], contents: dict[Any, Any]) -> None:
    for key, value in contents.items():
        OrderedDict.__setitem__(target, key, value)


DICT_ITEMS = _items_part(dict, lambda target: dict(dict.items(target)), dict.update)
ORDERED_ITEMS = _items_part(OrderedDict, lambda target: dict(OrderedDict.items(target)), _add_in_order)
_ITEMS: dict[type, Part] = {
    OrderedDict: ORDERED_ITEMS,
    defaultdict: DICT_ITEMS,
    dict: DICT_ITEMS,
    list: _items_part(list, list.copy, list.extend),
    deque: _items_part(deque, list, deque.extend),
    set: _items_part(set, list, set.update),
}


def _write_attributes(target: object, contents: dict[str, Any]) -> None:
    # Never empty, not even for a moment: another thread may be reading.
    attributes = vars(target)
    for name in attributes.keys() - contents.keys():
        del attributes[name]
    attributes.update(contents)


ATTRIBUTES = Part(lambda target: vars(target).copy(), _write_attributes)


def _slots_part(names: list[str]) -> Part:
    def write(target: object, contents: dict[str, Any]) -> None:
        for name in names:
            if name in contents:
                object.__setattr__(target, name, contents[name])
            elif hasattr(target, name):
                object.__delattr__(target, name)

    return Part(
        lambda target: {name: getattr(target, name) for name in names if hasattr(target, name)}, write
    )


# Machinery, which keeps running through a recomputation: rolling back FSDP's or a logger's state breaks it.
_MACHINERY = (sys.stdlib_module_names | {"torch", "numpy", "ckconf", "pybind11_builtins"}) - {
    "__main__",
    "abc",
    "argparse",
    "collections",
    "typing",
}
_BASES = (*_ITEMS, SimpleNamespace, object)
_HEAP_TYPE = 1 << 9
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)


def _is_ordinary(cls: type) -> bool:
    package = (cls.__module__ or "").partition(".")[0]
    # Classes made by make_dataclass or types.new_class claim to come from "types".
    return bool(cls.__flags__ & _HEAP_TYPE) and (package not in _MACHINERY or package == "types")


def _parts_of(cls: type) -> tuple[Part, ...]:
    """How to read an instance. Empty for classes whose state is hidden, or is none of the model's."""
    if issubclass(cls, type | nn.Module) or not all(
        base in _BASES or _is_ordinary(base) for base in cls.__mro__
    ):
        return ()
    parts = [_ITEMS[base] for base in cls.__mro__ if base in _ITEMS][:1]
    if cls.__dictoffset__ or any("__dict__" in vars(base) for base in cls.__mro__):
        parts.append(ATTRIBUTES)
    slots = copyreg._slotnames(cls) + ["default_factory"] * issubclass(cls, defaultdict)  # type: ignore[attr-defined]
    if slots:
        parts.append(_slots_part(slots))
    return tuple(parts)


parts_of: Callable[[type], tuple[Part, ...]] = lru_cache(maxsize=1024)(_parts_of)


def _assign_items(table: Any, contents: dict[str, Any]) -> None:
    for key, value in contents.items():
        table[key] = value


_FIXED_ITEMS = Part(lambda table: dict(table.items()), _assign_items)


def items_part(table: object) -> Part:
    """For one of a module's tables. A TorchScript module's are not dicts, and their keys are fixed."""
    return parts_of(type(table))[0] if isinstance(table, dict) else _FIXED_ITEMS


def is_shared_between_threads(instance: object) -> bool:
    kinds = set(map(type, getattr(instance, "__dict__", {}).values())) - ATOMS
    return any(issubclass(kind, _LOCKS) for kind in kinds)


def can_be_rebuilt(cls: type) -> bool:
    """Whether an empty instance, filled through its parts, is as good as the original."""
    return not hasattr(cls, "__del__") and not issubclass(cls, deque)


def empty_instance(cls: type) -> Any:
    base: Any = next(base for base in cls.__mro__ if base in _BASES)
    return base.__new__(cls)
