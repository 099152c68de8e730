"""A long list in a trace's copy of the program, such as a data set's rows."""

from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex


class Records(list[Any]):
    """Holds the program's own records, and puts a copy in the place of each as it is first read."""

    __slots__ = ("_copies", "_copy", "_originals")

    def __init__(self, originals: list[Any], copy: Callable[[Any], Any]) -> None:
        super().__init__(originals)
        self._originals, self._copy = set(map(id, originals)), copy
        self._copies: dict[int, Any] = {}

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self[each] for each in range(len(self))[place]]
        if (key := id(record := super().__getitem__(place))) in self._originals:
            if key not in self._copies:
                self._copies[key] = self._copy(record)
            self[place] = record = self._copies[key]
        return record

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __add__(self, other: Any) -> Any:
        return [*self, *other]

    def __radd__(self, other: Any) -> Any:
        return [*other, *self]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (self[:],)

    def copy(self) -> Any:
        return self[:]

    def pop(self, place: SupportsIndex = -1) -> Any:
        record = self[place]
        del self[place]
        return record
