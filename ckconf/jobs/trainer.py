"""ckconf's own training loop, as an adapter of the supervisor."""

import itertools
import statistics
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from ckconf.errors import BudgetError
from ckconf.jobs.job import Job, seed_everything
from ckconf.jobs.workload import Batch
from ckconf.memory import build_optimizer
from ckconf.memory.step import clip_gradients, gradients_kept_local, loss_in
from ckconf.supervision.supervisor import Supervisor


class Trainer:
    """Trains the job's model, which the supervisor has started on."""

    def __init__(self, job: Job, batches: Iterator[Batch], supervisor: Supervisor) -> None:
        self._job, self._batches, self._supervisor = job, batches, supervisor
        self._objective = job.distribute(job.model)
        self._estimated = job.sample_step()
        self._optimizer = build_optimizer(self._objective, self._estimated)
        supervisor.training.add_optimizers([self._optimizer] if self._optimizer else [])
        has_half_weights = any(p.dtype == torch.float16 and p.requires_grad for p in job.model.parameters())
        scales = (
            self._estimated.autocast == torch.float16 and self._optimizer is not None and not has_half_weights
        )
        self._scaler = torch.amp.GradScaler(job.device.type, enabled=scales)
        self._latest: list[Batch] = []
        self._steps_taken = 0
        seed_everything(job.settings.train.seed + job.mesh.readers(job.ranks)[0])

    def step(self) -> float:
        """Takes one optimizer step, and returns the mean loss over its batches and the ranks."""
        self._latest = list(itertools.islice(self._batches, self._estimated.accumulate))
        return self._advance(self._latest)

    def has_finite_weights(self) -> bool:
        """On every rank. Each must call this."""
        weights = (each.detach() for each in self._job.model.parameters() if each.requires_grad)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in weights)
        return all(self._job.ranks.gather(all(shard.isfinite().all() for shard in shards)))

    def finish_measuring(self) -> None:
        """If no step was steady yet, repeats the last until one is. That changes the weights."""
        while not all(self._job.ranks.gather(self._supervisor.is_steady)):
            self._advance(self._latest)

    def _advance(self, batches: list[Batch]) -> float:
        losses = []
        for count, batch in enumerate(batches, start=1):
            batch = self._announced(batch)
            with gradients_kept_local(self._objective, self._estimated.no_sync and count < len(batches)):
                loss = self._forward(batch)
                self._scaler.scale(loss / len(batches)).backward()
            losses.append(loss.item())
            del loss
        if self._optimizer is not None:
            if self._estimated.max_grad_norm is not None:
                self._scaler.unscale_(self._optimizer)
                clip_gradients(self._objective, self._estimated.max_grad_norm)
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._objective.zero_grad(set_to_none=True)
        self._steps_taken += 1
        with self._job.ranks.together():
            self._supervisor.end_step()
        return statistics.fmean(self._job.ranks.gather(statistics.fmean(losses)))

    def _announced(self, batch: Batch) -> Batch:
        """The batch on the device, once the supervisor has seen it."""
        batch = self._job.placed(batch, device=None)
        try:
            self._supervisor.before_batch(self._job.step(batch))
        except BudgetError as error:
            raise BudgetError(f"step {self._steps_taken + 1} has a larger batch. {error}") from error
        return self._job.placed(batch, self._job.device)

    def _forward(self, batch: Batch) -> Tensor:
        dtype = self._estimated.autocast
        with torch.autocast(self._job.device.type, dtype) if dtype else nullcontext():
            return loss_in(self._objective(lambda: batch))
