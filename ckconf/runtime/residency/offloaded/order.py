"""The order in which weights are used, as the latest forward and the latest backward went."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

_Item = TypeVar("_Item", bound=Hashable)
_MOST_VISITS = 64  # a decoding loop comes back to its weights without end


class Order(Generic[_Item]):
    """What followed each visit last time. A shared weight is visited several times in a pass."""

    def __init__(self) -> None:
        self.passes = 0
        self._following: dict[tuple[bool, tuple[_Item, int] | None], tuple[_Item, int]] = {}
        self._visits: Counter[_Item] = Counter()
        self._latest: tuple[_Item, int] | None = None
        self._is_backward = False

    def turn(self, *, is_backward: bool) -> None:
        """Begin a pass if the direction has changed."""
        if is_backward != self._is_backward:
            self._end_pass()
            self._is_backward = is_backward

    def visit(self, item: _Item) -> None:
        if self._latest is not None and self._following.get((self._is_backward, None)) == (item, 0):
            self._end_pass()  # as when batches are evaluated one after another
        visit = item, self._visits[item]
        self._visits[item] = min(visit[1] + 1, _MOST_VISITS)
        self._following[self._is_backward, self._latest] = self._latest = visit

    def upcoming(self) -> Iterator[_Item]:
        """What is expected in the rest of this pass. It may go round in a circle."""
        visit = self._latest
        while (visit := self._following.get((self._is_backward, visit))) is not None:
            yield visit[0]

    def _end_pass(self) -> None:
        if self._latest is not None:
            self._following.pop((self._is_backward, self._latest), None)
        self._latest, self.passes = None, self.passes + 1
        self._visits.clear()
