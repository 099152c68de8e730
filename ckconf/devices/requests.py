"""What one op asks of the allocator, in order. No dispatch mode can see this, so rules describe it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor


class Request(NamedTuple):
    """`take` has a size, and `free` the position of a `take`. `result` has the number of a tensor that the op
    returns. `library` is the first use on a thread of a library that keeps a workspace, with its size."""

    action: Literal["take", "free", "result", "library"]
    value: int


class OpCall:
    """An op's arguments and results, on which a rule notes the requests.

    The results that a rule does not place come after what it notes, and then all scratch memory is freed.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], results: list[Tensor | None]) -> None:
        self.args, self.kwargs, self.results = args, kwargs, results
        self.requests: list[Request] = []

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def result(self) -> Tensor:
        return next(each for each in self.results if each is not None)

    def take(self, *sizes: int) -> list[int]:
        """Allocates scratch memory, and returns the handles by which to free it early."""
        start = len(self.requests)
        self.requests += [Request("take", size) for size in sizes if size]
        return list(range(start, len(self.requests)))

    def free(self, handles: list[int]) -> None:
        self.requests += [Request("free", handle) for handle in handles]

    def borrow(self, *sizes: int) -> None:
        """Scratch memory that is freed before the next request."""
        self.free(self.take(*sizes))

    def make(self, *positions: int) -> None:
        """Allocates the results at these positions of the op's tuple, by default all."""
        present = [position for position, each in enumerate(self.results) if each is not None]
        for position in positions or present:
            if position in present and (request := Request("result", present.index(position))):
                self.requests += [] if request in self.requests else [request]

    def keep_for_library(self, nbytes: int) -> None:
        self.requests.append(Request("library", nbytes))

    def finished(self) -> tuple[Request, ...]:
        """All the requests; or none, if they are just the results in order."""
        if not self.requests:
            return ()
        self.make()
        freed = {value for action, value in self.requests if action == "free"}
        self.free([i for i, (action, _) in enumerate(self.requests) if action == "take" and i not in freed])
        return tuple(self.requests)


def rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def excess_bytes(requests: Sequence[Request], result_bytes: Sequence[int]) -> int:
    """The most that the op holds at once, beyond its results."""
    level = peak = 0
    for action, value in requests:
        if action == "result":
            level += result_bytes[value]
        elif action != "library":
            level += value if action == "take" else -requests[value].value
        peak = max(peak, level)
    return peak - level
