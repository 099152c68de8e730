"""For `compile: true`: all that a loss does to a tile of a head's output, as one compiled function."""

from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

from ckconf._torch.graphs import NotCompiled
from ckconf.runtime.compiling.graph_call import GraphCall
from ckconf.runtime.compiling.obstacles import obstacle_around
from ckconf.runtime.modes.chunked_loss.expression import Apply, Term
from ckconf.runtime.region import Region


class _Step(NamedTuple):
    """Each argument is a place among the values so far. The result takes the next one."""

    function: Callable[..., Any]
    args: tuple[int, ...]
    kwargs: tuple[tuple[str, int], ...]


class Fused:
    """An expression, down to its `leaves`: constants, and the terms that are shared or no function."""

    def __init__(self, root: Apply, shared: Collection[Hashable]) -> None:
        self.leaves: list[Any] = []
        self._steps: list[_Step] = []
        self._root, self._shared = root, shared
        self._add(root)

    def _add(self, node: Any) -> int:
        """Leaves count from -1 downwards."""
        is_inner = isinstance(node, Apply) and node.key not in self._shared
        if not (node is self._root or (is_inner and node.settings.state == self._root.settings.state)):
            self.leaves.append(node)
            return -len(self.leaves)
        args = tuple(map(self._add, node.args))
        kwargs = tuple((name, self._add(each)) for name, each in node.kwargs.items())
        self._steps.append(_Step(node.function, args, kwargs))
        return len(self._steps) - 1

    def run(self, region: Region, value_of: Callable[[Term], Any]) -> Callable[[], Any]:
        """Evaluates the leaves. What it returns evaluates the rest, and wants the root's settings."""
        values, steps = list(map(value_of, self.leaves)), tuple(self._steps)

        def evaluate() -> Any:
            try:
                if obstacle := obstacle_around():
                    raise NotCompiled(obstacle)
                return GraphCall(region, "none").call_function(_evaluate, (steps, values), purpose=steps)
            except NotCompiled as cause:
                region.note_uncompiled(str(cause))
            return _evaluate(steps, values)

        return evaluate


def _evaluate(steps: tuple[_Step, ...], leaves: list[Any]) -> Any:
    made: list[Any] = []
    for function, args, kwargs in steps:
        values = made + leaves[::-1]
        made.append(function(*[values[at] for at in args], **{name: values[at] for name, at in kwargs}))
    return made[-1]
