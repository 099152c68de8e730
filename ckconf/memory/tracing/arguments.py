"""Finds and replaces the tensors in an op's arguments and results."""

from collections.abc import Callable
from typing import Any

_SEQUENCES = (list, tuple)
_CONTAINERS = (list, tuple, dict)


def mapped(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """`value` with `function` applied to each instance of `kind` in it.

    An op's arguments and results nest only in lists, tuples and a dict, so this beats a pytree severalfold.
    """
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)([mapped(item, kind, function) for item in value])
    return value


def leaves(value: Any, kind: type) -> list[Any]:
    """The instances of `kind`, in the order in which `mapped` meets them."""
    found = []
    for item in value.values() if type(value) is dict else value if type(value) in _SEQUENCES else (value,):
        if isinstance(item, kind):
            found.append(item)
        elif type(item) in _CONTAINERS and item:
            found += leaves(item, kind)
    return found
