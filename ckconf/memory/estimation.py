"""`estimate`: the memory of a step, with nothing allocated."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from ckconf.devices.cuda.queue import duration_of
from ckconf.devices.cuda.reservation import CUDNN_WORKSPACE_BYTES, Reservation
from ckconf.devices.cuda.speed import speed_of
from ckconf.errors import CkconfError, CkconfWarning
from ckconf.memory.away import weights_away
from ckconf.memory.breakdown import by_module
from ckconf.memory.remarks import assumptions_of, remarks_on
from ckconf.memory.results import Estimate, thin_timeline
from ckconf.memory.step import Step, check_arguments
from ckconf.memory.tracing.fake_model import FakeModel, fake_model
from ckconf.memory.tracing.likeness import Unlike
from ckconf.memory.tracing.parallel import Parallel
from ckconf.memory.tracing.repetition import Repetition
from ckconf.memory.tracing.trace import Trace, cycle_collector_off, trace_step
from ckconf.memory.trial import Trial

Progress = Callable[[str], None]  # is given a line as each piece of slow work begins


def estimate(
    model: nn.Module,
    step: Step,
    policy: Any = None,
    *,
    target: str | None = None,
    world_size: int = 1,
    parallel: Parallel = None,
    capacity: int | str | None = None,
    allocator: str | None = None,
    progress: Progress | None = None,
) -> Estimate:
    """What one rank's device would hold during a steady-state step. The model may be on the meta device.

    `policy` is whatever `load_policy` takes; `None` is the model as it is. `target` is "cpu", "cuda" or a
    card, by default the model's device, and needs no GPU. `parallel` is "ddp", "fsdp", or a function that
    spreads a model with `torch.distributed`, over `world_size` ranks that each have the step's batch.
    `capacity` is what torch's allocator may take, by default the card's.
    `allocator` is a `PYTORCH_CUDA_ALLOC_CONF` string, by default this process's. `progress` is given a line
    as the trace begins. The step runs on a copy of the model and of all that it reaches.
    """
    check_arguments(model, step)
    trial = Trial.of(model, policy)
    if progress:
        progress("tracing the step")
    placement: dict[str, Any] = {
        "world_size": world_size,
        "parallel": parallel,
        "capacity": capacity,
        "allocator": allocator,
    }
    return estimate_fake(partial(fake_model, model, step, trial, target=target, **placement))


def estimate_fake(make_fake: Callable[[], AbstractContextManager[FakeModel]]) -> Estimate:
    """Like blocks are traced only once, if that proves sound. A fake model serves for one trace."""
    repetition = None
    with cycle_collector_off():
        try:
            with make_fake() as fake:
                repetition = Repetition(fake)
                return _summarized(fake, trace_step(fake, repetition.confirm))
        except (Unlike, CkconfError):
            if not repetition:
                raise
        with make_fake() as fake:
            return _summarized(fake, trace_step(fake))


def _summarized(fake: FakeModel, trace: Trace) -> Estimate:
    if trace.outgrown:
        warnings.warn(
            f"The run may not fit where its estimate does: {trace.outgrown}.", CkconfWarning, stacklevel=4
        )
    kinds: Counter[str] = Counter()
    for allocation in trace.at_peak:
        kinds[allocation.kind] += allocation.nbytes
    target, reservation = fake.tracer.target, None
    if trace.histories:
        headroom = CUDNN_WORKSPACE_BYTES if fake.tracer.convolved else 0
        headroom += fake.tracer.most_borrowed  # how it cuts up the cache depends on which launches take it
        reservation = Reservation(trace.histories, target.allocator, headroom)
    away = weights_away(fake.regions, fake.other_pagers)
    duration = None if target.is_any_gpu else target.card and duration_of(trace.tasks, speed_of(target.card))
    return Estimate(
        device=target.kind,
        target=target.name,
        capacity_bytes=target.capacity,
        reservation=reservation,
        by_device={f"cuda:{index}" if reservation else "cpu": peak for index, peak in trace.peaks.items()},
        peak_bytes=int(trace.levels.max()),
        peak_phase=trace.peak_phase,
        resident_bytes=trace.resident_bytes,
        activation_bytes=trace.activation_bytes,
        host_bytes=trace.offloaded.host_peak + away["cpu"],
        disk_bytes=trace.offloaded.peak["disk"] + away["disk"],
        timeline=thin_timeline(trace.levels, [(tick - trace.start, phase) for tick, phase in trace.phases]),
        by_kind=dict((+kinds).most_common()),
        by_module=by_module(trace.at_peak, fake.paths, fake.blocks),
        flops=trace.flops,
        recomputed_flops=trace.recomputed_flops,
        step_seconds=duration.seconds if duration else None,
        copy_wait_seconds=duration.waiting if duration else None,
        world_size=fake.parallelism.world_size,
        parallel=fake.parallelism.kind,
        communicates=fake.tracer.communicated,
        assumptions=assumptions_of(fake),
        advice=remarks_on(fake, trace, fake.regions),
    )
