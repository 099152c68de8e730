"""Finds the largest batch that fits a budget."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ckconf.errors import CkconfError
from ckconf.memory.estimation import Progress, estimate_fake
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room, target_of_budget
from ckconf.memory.search import largest_fitting
from ckconf.memory.state import Holdings
from ckconf.memory.step import Step, check_arguments
from ckconf.memory.tracing.fake_model import BATCH, FakeModel, fake_model
from ckconf.memory.tracing.parallel import world_size_of
from ckconf.memory.tracing.shape_tensor import info_of
from ckconf.memory.trial import Trial
from ckconf.policy import format_size

_LARGEST_BATCH = 2**30


@dataclass(frozen=True, kw_only=True)
class LargestBatch:
    size: int
    estimate: Estimate  # of the step with that batch

    def __str__(self) -> str:
        size = f"{self.size} or more" if self.size == _LARGEST_BATCH else self.size
        return f"a batch of {size} fits, at an estimated peak of {format_size(self.estimate.peak_bytes)}"


def largest_batch(
    model: nn.Module,
    step: Step,
    policy: Any = None,
    *,
    budget: int | str,
    reserve: int | str = 0,
    known: Estimate | None = None,
    progress: Progress | None = None,
    target: str | None = None,
    **placement: Any,
) -> LargestBatch:
    """The most examples for which the estimated peak plus `reserve` is within `budget`, a size or a card.

    The step's batch is repeated or cut along the first dimension of its tensors. Raises `BudgetError` if not
    even one example fits. The search ends at 2**30 examples, and for a card it is to within 1%. `known`,
    the estimate of the step as it is, spares a trace. The other keywords are those of `estimate`.
    """
    check_arguments(model, step)
    room = Room.of(
        budget, reserve, placement.get("capacity"), world_size_of(model, placement.get("world_size", 1))
    )
    target = target_of_budget(budget, target)
    trial = Trial.of(model, policy)
    if (given := batch_size_of(step.batch)) is None:
        raise CkconfError("The step's batch holds no tensor whose first dimension could be the batch size.")

    @contextmanager
    def fake_at(size: int) -> Iterator[FakeModel]:
        with fake_model(model, step, trial, target=target, **placement) as fake:
            yield _rebatched(fake, given, size)

    def estimate_at(size: int) -> Estimate:
        if progress:
            progress(f"tracing a batch of {size:,}")
        return estimate_fake(partial(fake_at, size))

    size, found = largest_fitting(
        estimate_at, room, given, known, most=_LARGEST_BATCH, smallest="a batch of 1"
    )
    return LargestBatch(size=size, estimate=found)


def batch_size_of(batch: Any) -> int | None:
    lengths = Counter(len(tensor) for tensor in Holdings(batch).tensors if tensor.dim())
    return lengths.most_common(1)[0][0] if lengths else None


def _rebatched(fake: FakeModel, given: int, size: int) -> FakeModel:
    """The new batch is made of shape tensors, so a size of millions costs nothing."""
    batch = [fake.step.batch]
    holdings = Holdings(batch)
    resized = {}
    for tensor in holdings.tensors:
        if tensor.dim() and len(tensor) == given:
            rows = torch.arange(size, device=tensor.device) % given
            resized[id(tensor)] = new = tensor.detach()[rows].requires_grad_(tensor.requires_grad)
            fake.tracer.ledger.release(info_of(tensor).allocation)
            info_of(new).allocation.kind, info_of(new).allocation.module = "batch", BATCH
            del rows
    holdings.replace(lambda tensor: resized.get(id(tensor), tensor))
    return replace(fake, step=replace(fake.step, batch=batch[0]))
