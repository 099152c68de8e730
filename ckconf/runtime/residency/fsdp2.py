"""Recomputing a module that FSDP2 has already resharded, as `group` and `drop_output` do."""

from typing import Any

from torch import nn

from ckconf._torch.sharding import fsdp_modules, is_resharded
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.undo import Undo


class Fsdp2(Residency):
    def moves(self, module: nn.Module) -> bool:
        # isinstance(module, FSDPModule), without importing torch.distributed.fsdp for those who don't use it.
        return hasattr(type(module), "unshard") and hasattr(type(module), "reshard")

    def bring(self, module: Any, undo: Undo) -> None:
        if is_resharded(module):
            undo.callback(module.reshard)
            module.unshard()

    def parts_in(self, module: nn.Module) -> list[nn.Module]:
        return [each for each in fsdp_modules(module) if each is not module]

    def is_left_whole(self, part: nn.Module) -> bool:
        return self.moves(part) and not is_resharded(part)
