"""What data parallelism adds to, or takes from, one rank's memory. No process group is needed."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ckconf._torch.estimating import fsdp_hooks, fsdp_settings
from ckconf.errors import CkconfError
from ckconf.transform import find_blocks


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The arguments of one `fully_shard` call."""

    reshard_after_forward: bool = True
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    kind: str | None = None  # "ddp" or "fsdp"
    world_size: int = 1
    gradients_in_buckets: bool = False
    units: dict[nn.Module, Sharding] = field(default_factory=dict)  # parents before their children


def parallelism_of(model: nn.Module, parallel: str | None, world_size: int) -> Parallelism:
    """A model that is already wrapped speaks for itself, but may be asked about another `world_size`."""
    if type(world_size) is not int or world_size < 1:
        raise CkconfError(f"world_size must be a whole number from 1 up, not {world_size!r}.")
    asked = None if parallel is None else str(parallel).strip().lower()
    if asked not in (None, "ddp", "fsdp"):
        raise CkconfError(f"parallel: '{parallel}' is not one of ddp, fsdp.")
    found = _already_wrapped(model, world_size)
    if found is not None and asked not in (None, found.kind):
        raise CkconfError(f"parallel: the model is already wrapped for {found.kind}, not {asked}.")
    if found is not None:
        return found
    if asked is None and world_size > 1:
        raise CkconfError(
            f"world_size is {world_size}, so say how the ranks share the work: parallel=ddp or fsdp."
        )
    units = {}
    if asked == "fsdp":
        units = {block: Sharding() for block in find_blocks(model).values()}
        units = {model: Sharding(reshard_after_forward=False), **units}
    return Parallelism(kind=asked, world_size=world_size, units=units)


def _already_wrapped(model: nn.Module, world_size: int) -> Parallelism | None:
    if sharded := _fsdp_modules(model):
        units = {}
        for module in sharded:
            reshards, param_dtype, reduce_dtype = fsdp_settings(module, is_root=module is sharded[0])
            units[module] = Sharding(
                reshard_after_forward=reshards, param_dtype=param_dtype, reduce_dtype=reduce_dtype
            )
        shard: Any = next(filter(is_fsdp_shard, model.parameters()), None)
        ranks = 1 if shard is None else shard.device_mesh.size(-1)
        return Parallelism(kind="fsdp", world_size=world_size if world_size > 1 else ranks, units=units)
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return Parallelism(
                kind="ddp",
                world_size=world_size if world_size > 1 else module.process_group.size(),
                gradients_in_buckets=module.gradient_as_bucket_view,
            )
    return None


def _fsdp_modules(model: nn.Module) -> list[nn.Module]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and in use only if it has been
    return [module for module in model.modules() if fsdp and isinstance(module, fsdp.FSDPModule)]


def is_fsdp_shard(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and hasattr(tensor, "device_mesh")


def take_parallel_wrappers_off(model: nn.Module) -> None:
    """A trace must start no collective. The caller puts the modules' attributes and hooks back."""
    for module in _fsdp_modules(model):
        for handle in fsdp_hooks(module):
            handle.remove()
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module.forward = module.module.__call__  # type: ignore[method-assign]
