"""A long list of flat objects in an argument, such as a key/value cache's layers, noted in bulk.

Every block is handed the whole cache. Walking it object by object would take time that grows with the
square of the depth, so here no Python runs for each attribute.
"""

import weakref
from itertools import chain, compress, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor

from ckconf._torch.tensors import is_fake, versions_of
from ckconf.runtime.region import Region
from ckconf.runtime.replay import containers
from ckconf.runtime.replay.guard import TensorPath, overwritten
from ckconf.runtime.tensors import is_shape_only
from ckconf.runtime.undo import Undo

FEWEST_RECORDS = 8


class Records:
    """The attributes that the objects had. Their tensors are held as they are, and must not be written to."""

    def __init__(
        self, items: list[Any], states: list[dict[str, Any]], tensors: list[Tensor], path: TensorPath
    ) -> None:
        self._kinds = list(map(type, items))
        self._items = list(map(weakref.ref, items))  # they may come to hold the region's own graph
        self._states, self._tensors, self._path = states, tensors, path
        self._versions = versions_of(tensors)

    @staticmethod
    def of(items: list[Any], path: TensorPath) -> "Records | None":
        """None unless every attribute of every item is a constant or a tensor."""
        states: list[Any] = list(map(dict.copy, map(attrgetter("__dict__"), items)))
        values = list(chain.from_iterable(map(dict.values, states)))
        kinds = list(map(type, values))
        tensor_kinds = set(kinds) - containers.ATOMS
        if not all(kind is Tensor or is_fake(kind) for kind in tensor_kinds):
            return None
        return Records(items, states, list(compress(values, map(tensor_kinds.__contains__, kinds))), path)

    def restore(self, region: Region, undo: Undo) -> list[Any]:
        """The objects, with their attributes as they were until `undo`."""
        if (versions := versions_of(self._tensors)) != self._versions:
            self._refuse(region, versions)
        items = [reference() for reference in self._items]
        items = [
            object.__new__(k) if item is None else item for k, item in zip(self._kinds, items, strict=True)
        ]
        undo.callback(_assign, items, list(map(vars, items)))
        _assign(items, list(map(dict.copy, self._states)))
        return items

    def _refuse(self, region: Region, versions: list[int]) -> None:
        changed = {
            id(t) for t, old, new in zip(self._tensors, self._versions, versions, strict=True) if old != new
        }
        errors = [
            overwritten(region, ((self._path, place), name))
            for place, state in enumerate(self._states)
            for name, value in state.items()
            if id(value) in changed
        ]
        if not is_shape_only(self._tensors[0]):
            raise errors[0]


def _assign(items: list[Any], states: list[dict[str, Any]]) -> None:
    list(map(object.__setattr__, items, repeat("__dict__"), states))
