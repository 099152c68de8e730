"""Spreads a model over the ranks, with torch's own DDP or FSDP2 and transformers' tensor parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckconf.jobs.batches import map_tensors
from ckconf.jobs.ranks import Ranks
from ckconf.jobs.settings import FsdpSettings, Settings, SettingsError, first_line
from ckconf.jobs.workload import Batch, Workload
from ckconf.memory.sharding import Objective, shard_blocks


@dataclass(frozen=True, kw_only=True)
class Mesh:
    """How `world_size` ranks share the work. Those that split a layer between them are neighbours."""

    kind: str | None  # "ddp" or "fsdp"
    world_size: int
    tensor_parallel: int
    fsdp: FsdpSettings

    @classmethod
    def of(cls, settings: Settings, ranks: Ranks) -> "Mesh":
        size, split, fsdp = settings.world_size or ranks.world_size, settings.tensor_parallel, settings.fsdp
        if size % (split * fsdp.replicas):
            raise SettingsError(
                f"world_size: {size} is not a multiple of tensor_parallel={split} times "
                f"fsdp.replicas={fsdp.replicas}. Set world_size, or start that many ranks."
            )
        model = settings.model
        if split > 1 and (model.kind != "hf" or model.quantize or model.lora.r):
            raise SettingsError(
                "tensor_parallel follows transformers' plan, so it is for model=hf, without "
                "model.quantize or model.lora. To estimate another model, use parallel=function in Python."
            )
        kind = settings.parallel or ("ddp" if size > 1 else None)
        return cls(kind=kind, world_size=size, tensor_parallel=split, fsdp=fsdp)

    @property
    def name(self) -> str | None:
        return f"{self.kind}+tp" if self.tensor_parallel > 1 else self.kind

    def readers(self, ranks: Ranks) -> tuple[int, int]:
        """This rank's place among those that read different data, and their number."""
        return ranks.rank // self.tensor_parallel, max(ranks.world_size // self.tensor_parallel, 1)

    def distribute(self, workload: Workload, device: torch.device, model: nn.Module) -> nn.Module:
        """The model and its loss as one module, on this rank's device."""
        if self.kind == "fsdp":
            return self._sharded(workload.loss, device, model)
        objective = Objective(model, workload.loss).to(device)
        if self.kind == "ddp":
            return DistributedDataParallel(
                objective, find_unused_parameters=not workload.uses_every_parameter
            )
        return objective

    def _sharded(self, loss: Callable[..., Any], device: torch.device, model: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy

        fsdp, split = self.fsdp, self.tensor_parallel
        shape = (1, fsdp.replicas, self.world_size // (fsdp.replicas * split), split)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp"))
        if split > 1:
            _split_layers(model, mesh)
        gathered, reduced = (name and getattr(torch, name) for name in (fsdp.param_dtype, fsdp.reduce_dtype))

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(gathered) if tensor.is_floating_point() else tensor

        def cast_loss(model: nn.Module, batch: Batch) -> Any:
            return loss(model, map_tensors(cast, batch))

        objective = Objective(model, cast_loss if gathered else loss)
        # Each call moves its own parameters, so the device never holds the whole model.
        shard_blocks(
            objective,
            mesh["dp_replicate", "fsdp"] if fsdp.replicas > 1 else mesh["fsdp"],
            reshard=fsdp.reshard,
            mp_policy=MixedPrecisionPolicy(gathered, reduced),  # type: ignore[arg-type]
        )
        return objective


def _split_layers(model: Any, mesh: Any) -> None:
    """What `from_pretrained` does for a `DistributedConfig`, on a model that is already built."""
    for module in model.modules():  # its plan splits each use of a tied weight by itself
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach(), weight.requires_grad))
    try:
        from transformers.distributed import DistributedConfig
        from transformers.distributed.utils import TransformersDeviceMesh

        config = DistributedConfig(tp_size=mesh["tp"].size())
        model.maybe_distribute_model(model, config, TransformersDeviceMesh(mesh, mesh))
    except ImportError as error:
        raise SettingsError(f"tensor_parallel needs a later transformers ({error}).") from error
    except ValueError as error:
        raise SettingsError(f"tensor_parallel: {first_line(error)}") from error
    model.tie_weights()
