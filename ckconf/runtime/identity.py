"""Tables of modules that go by identity.

A module may have a `__hash__` and an `__eq__` of its own. A torchmetrics metric's hash changes with its
state, and it equals everything. So a plain dict or set of modules is good only until the next forward.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, MutableSet
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class IdDict(MutableMapping[_Key, _Value]):
    def __init__(self, items: Iterable[tuple[_Key, _Value]] = ()) -> None:
        self._entries: dict[int, tuple[Callable[[], _Key | None], _Value]] = {}
        self.update(items)

    def _reference(self, key: _Key) -> Callable[[], _Key | None]:
        return lambda: key

    def __getitem__(self, key: _Key) -> _Value:
        return self._entries[id(key)][1]

    def __setitem__(self, key: _Key, value: _Value) -> None:
        self._entries[id(key)] = self._reference(key), value

    def __delitem__(self, key: _Key) -> None:
        del self._entries[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._entries

    def __iter__(self) -> Iterator[_Key]:
        keys = [reference() for reference, _ in self._entries.copy().values()]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        self._entries.clear()


class WeakIdDict(IdDict[_Key, _Value]):
    """An entry goes when its key does."""

    def _reference(self, key: _Key) -> Callable[[], _Key | None]:
        table, number = weakref.ref(self), id(key)

        def drop(_: object) -> None:
            if (live := table()) is not None:
                live._entries.pop(number, None)

        return weakref.ref(key, drop)


class WeakIdSet(MutableSet[_Key]):
    def __init__(self) -> None:
        self._members: WeakIdDict[_Key, None] = WeakIdDict()

    def add(self, value: _Key) -> None:
        self._members[value] = None

    def update(self, values: Iterable[_Key]) -> None:
        self._members.update((each, None) for each in values)

    def discard(self, value: _Key) -> None:
        self._members.pop(value, None)

    def clear(self) -> None:
        self._members.clear()

    def __contains__(self, value: object) -> bool:
        return value in self._members

    def __iter__(self) -> Iterator[_Key]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
