"""The interface of whatever moves a module's weights."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.undo import Undo


class Residency:
    """One kind of owner of weights. It has no state: that is on the modules, where the owner keeps it."""

    # It gives a weight other `data`, or another `Parameter`, for each use. So a replay makes again what the
    # first run saved of a weight, which would otherwise stay on the device or be the wrong tensor.
    swaps: ClassVar[bool] = False

    def moves(self, module: nn.Module) -> bool:
        """Whether the module's weights may be away when backward wants to run it again."""
        raise NotImplementedError

    def bring(self, module: nn.Module, undo: Undo) -> None:
        """Make the module's weights whole and on their device until `undo`."""
        raise NotImplementedError

    def parts_in(self, module: nn.Module) -> list[nn.Module]:
        """The submodules whose weights it frees as their own calls end, even under an alias."""
        return []

    def is_left_whole(self, part: nn.Module) -> bool:
        """Whether one of those has its whole weights between calls, though its next call will free them."""
        return False

    def run_whole(self, module: nn.Module, arguments: list[Any], run: Callable[[], Any]) -> Any:
        """Return `run()`, a call that may repeat `forward`, with the weights of all the module's parts there.

        The weights must be there for its backward too.
        """
        return run()

    def hold_for_tiles(self, module: nn.Module, undo: Undo) -> None:
        """Until `undo`, keep the weights there that `forward` itself would bring for each tile."""


def note_use(weight: Tensor) -> None:
    """For a swapped weight that is read after its owner has let it go.

    The owner may have loaded it on another stream, whose next load would take the memory at once.
    """
    if type(weight) in (Tensor, nn.Parameter) and weight.is_cuda:
        with hidden_from_modes():
            weight.record_stream(torch.cuda.current_stream(weight.device))
