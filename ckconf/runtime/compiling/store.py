"""The graphs of one rule, and the time that compiling them has taken."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from ckconf._torch.graphs import Compilation
from ckconf.runtime.identity import WeakIdDict


class Graphs:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self._compilations: dict[Any, Compilation] = {}
        self._kinds: WeakIdDict[nn.Module, Hashable] = WeakIdDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model compiles afresh."""
        return Graphs, ()

    def of(self, module: nn.Module, purpose: Hashable, *, dynamic: bool | None = None) -> Compilation:
        """One for all like modules. Each has a limit on its graphs, which unlike modules must not use up."""
        if module not in self._kinds:
            self._kinds[module] = _kind_of(module)
        key = self._kinds[module], purpose
        if key not in self._compilations:
            self._compilations[key] = Compilation(dynamic=dynamic)
        return self._compilations[key]


def _kind_of(module: nn.Module) -> Hashable:
    """Its classes, its shapes, and rates such as that of stochastic depth. An int may be a layer's number."""
    rates = (value for each in module.modules() for value in vars(each).values() if type(value) is float)
    return (*map(type, module.modules()), *(weight.shape for weight in module.parameters()), *rates)
