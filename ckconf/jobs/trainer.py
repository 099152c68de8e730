"""The training loop, which measures one of its own steps."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from ckconf import runtime
from ckconf.jobs.batches import shapes_of
from ckconf.jobs.job import Job, seed_everything
from ckconf.jobs.workload import Batch
from ckconf.memory import Measurement, PeakMeter, build_optimizer
from ckconf.memory.results import Phase
from ckconf.memory.step import clip_gradients, gradients_kept_local, loss_in

# The optimizer makes its state in the first step, DDP rebuilds its buckets in the second, and in both the
# regions check their recomputation.
_UNSTEADY_STEPS = 2
_MOST_MEASUREMENTS = 8


class Trainer:
    """Trains the job's model, with whatever policy is on it."""

    def __init__(self, job: Job, batches: Iterator[Batch]) -> None:
        self.measurement: Measurement | None = None
        self._job, self._batches = job, batches
        self._objective = job.distribute(job.model)
        self._regions = runtime.regions(job.model)
        self._estimated = job.sample_step()
        self._optimizer = build_optimizer(self._objective, self._estimated)
        has_half_weights = any(p.dtype == torch.float16 and p.requires_grad for p in job.model.parameters())
        scales = (
            self._estimated.autocast == torch.float16 and self._optimizer is not None and not has_half_weights
        )
        self._scaler = torch.amp.GradScaler(job.device.type, enabled=scales)
        self._batch_to_repeat = self._estimated.batch
        self._steps_taken = self._measurements_taken = 0
        seed_everything(job.settings.train.seed + job.mesh.readers(job.ranks)[0])

    def step(self) -> float:
        """Takes one optimizer step, and returns the mean loss over its batches and the ranks."""
        return self._advance(list(itertools.islice(self._batches, self._estimated.accumulate)))

    def has_finite_weights(self) -> bool:
        """On every rank. Each must call this."""
        weights = (each.detach() for each in self._job.model.parameters() if each.requires_grad)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in weights)
        return all(self._job.ranks.gather(all(shard.isfinite().all() for shard in shards)))

    def finish_measuring(self) -> Measurement:
        """If no step was steady and of the estimated shape, takes more. They change the weights."""
        while self.measurement is None:
            self._advance([self._batch_to_repeat] * self._estimated.accumulate)
        return self.measurement

    def _advance(self, batches: list[Batch]) -> float:
        ranks, measures = self._job.ranks, False
        if self.measurement is None:
            as_estimated = all(shapes_of(batch) == shapes_of(self._estimated.batch) for batch in batches)
            if as_estimated:
                self._batch_to_repeat = batches[0]
            measures = self._steps_taken >= _UNSTEADY_STEPS and all(ranks.gather(as_estimated))
        placed = [self._job.placed(batch, self._job.device) for batch in batches]
        loss = self._measured_step(placed) if measures else self._step(placed)
        self._steps_taken += 1
        return statistics.fmean(ranks.gather(loss))

    def _measured_step(self, batches: list[Batch]) -> float:
        is_steady = self._optimizer is None or bool(self._optimizer.state)

        def mark(phase: Phase) -> None:
            nonlocal is_steady
            meter.mark(phase)
            if phase == "backward" and any(region.learning for region in self._regions):
                is_steady = False

        # The estimate counts one batch. The step's others only wait, as in a loader's queue.
        with PeakMeter(self._objective, batches[0], self._optimizer) as meter:
            loss = self._step(batches, mark)
        self._measurements_taken += 1
        if all(self._job.ranks.gather(is_steady)) or self._measurements_taken == _MOST_MEASUREMENTS:
            self.measurement = meter.measurement
        return loss

    def _step(self, batches: list[Batch], mark: Callable[[Phase], None] = lambda phase: None) -> float:
        losses = []
        for count, batch in enumerate(batches, start=1):
            with gradients_kept_local(self._objective, self._estimated.no_sync and count < len(batches)):
                mark("forward")
                loss = self._forward(batch)
                mark("backward")
                self._scaler.scale(loss / len(batches)).backward()
            losses.append(loss.item())
            del loss
        if self._optimizer is not None:
            mark("optimizer")
            if self._estimated.max_grad_norm is not None:
                self._scaler.unscale_(self._optimizer)
                clip_gradients(self._objective, self._estimated.max_grad_norm)
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._objective.zero_grad(set_to_none=True)
        return statistics.fmean(losses)

    def _forward(self, batch: Batch) -> Tensor:
        dtype = self._estimated.autocast
        with torch.autocast(self._job.device.type, dtype) if dtype else nullcontext():
            return loss_in(self._objective(lambda: batch))
