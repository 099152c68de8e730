"""The interface of whatever moves a module's weights."""

from collections.abc import Iterable

from torch import Tensor, nn

from ckconf.runtime.undo import Undo


class Residency:
    """One kind of owner of weights. It has no state: that is on the modules, where the owner keeps it."""

    def moves(self, module: nn.Module) -> bool:
        """Whether the module's weights may be away when backward wants to run it again."""
        raise NotImplementedError

    def bring(self, module: nn.Module, weights: Iterable[Tensor | None], undo: Undo) -> None:
        """Make `weights`, which are the module's, whole and on their device until `undo`."""
        raise NotImplementedError
