"""Recomputing a module that FSDP2 has already resharded, as `group` and `drop_output` do."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ckconf._torch.sharding import has_resharded_splits
from ckconf.runtime.tensors import was_freed
from ckconf.runtime.undo import Undo


def shards_weights(module: object) -> bool:
    # isinstance(module, FSDPModule), without importing torch.distributed.fsdp for those who don't use it.
    return hasattr(type(module), "unshard") and hasattr(type(module), "reshard")


def gather(module: Any, weights: Iterable[Tensor | None], undo: Undo) -> None:
    """Make `weights` whole until `undo`, if `module`, which shards them, has freed them."""
    if any(weight is not None and was_freed(weight) for weight in weights) or has_resharded_splits(module):
        undo.callback(module.reshard)
        module.unshard()
