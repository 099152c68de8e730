"""Recomputing a module that FSDP2 has already resharded, as `group` and `drop_output` do."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ckconf._torch.sharding import has_resharded_splits
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.tensors import was_freed
from ckconf.runtime.undo import Undo


class Fsdp2(Residency):
    def moves(self, module: nn.Module) -> bool:
        # isinstance(module, FSDPModule), without importing torch.distributed.fsdp for those who don't use it.
        return hasattr(type(module), "unshard") and hasattr(type(module), "reshard")

    def bring(self, module: Any, weights: Iterable[Tensor | None], undo: Undo) -> None:
        given = [each for each in weights if each is not None]
        if given and (any(map(was_freed, given)) or has_resharded_splits(module)):
            undo.callback(module.reshard)
            module.unshard()
