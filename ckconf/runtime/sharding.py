"""Recomputing a module that FSDP2 has already resharded, as `group` and `drop_output` do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ckconf.runtime.tensors import was_freed


def shards_weights(module: object) -> bool:
    # isinstance(module, FSDPModule), without importing torch.distributed.fsdp for those who don't use it.
    return hasattr(type(module), "unshard") and hasattr(type(module), "reshard")


@contextmanager
def gathered(module: Any, weights: Iterable[Tensor | None]) -> Iterator[None]:
    """Make `weights` whole for the length of the block, if `module` shards them and has freed them."""
    if not shards_weights(module) or not any(w is not None and was_freed(w) for w in weights):
        yield
        return
    module.unshard()
    try:
        yield
    finally:
        module.reshard()
