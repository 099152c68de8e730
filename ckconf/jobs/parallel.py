"""Spreads a model over the ranks, with torch's own DDP or FSDP2."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ckconf.jobs.job import Job
from ckconf.jobs.workload import Batch
from ckconf.transform import find_blocks


class Objective(nn.Module):
    """A model and its loss as one call: DDP and FSDP act on the root's, and a loss may call any method."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._loss = loss

    def forward(self, next_batch: Callable[[], Batch]) -> Tensor:
        # Inside a function, a batch is safe from the wrappers, which would rebuild its containers.
        return self._loss(self.model, next_batch())


def distribute(job: Job) -> nn.Module:
    """The job's model and loss, on this rank's device."""
    objective = Objective(job.model, job.workload.loss)
    if job.parallel == "fsdp":
        return _sharded(objective, job.device, job.ranks.world_size)
    objective.to(job.device)
    if job.parallel == "ddp":
        return DistributedDataParallel(
            objective, find_unused_parameters=not job.workload.uses_every_parameter
        )
    return objective


def _sharded(objective: Objective, device: torch.device, world_size: int) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # Each call moves its own parameters, so the device never holds the whole model.
    mesh = init_device_mesh(device.type, (world_size,))
    for block in find_blocks(objective.model).values():
        fully_shard(block, mesh=mesh)
    fully_shard(objective, mesh=mesh)
    return objective
