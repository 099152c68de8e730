"""The graphs of one rule, and the time that compiling them has taken."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from ckconf._torch.graphs import Compilation


class Graphs:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self._compilations: dict[Any, Compilation] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model compiles afresh."""
        return Graphs, ()

    def of(self, module: nn.Module, purpose: Hashable, *, dynamic: bool | None = None) -> Compilation:
        """One for all modules of a class whose weights have the same shapes."""
        key = type(module), tuple(weight.shape for weight in module.parameters()), purpose
        if key not in self._compilations:
            self._compilations[key] = Compilation(dynamic=dynamic)
        return self._compilations[key]
