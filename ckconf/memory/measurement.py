"""`measure`: the memory of a real step."""

from typing import Any

import torch
from torch import nn

from ckconf import runtime
from ckconf.memory.meter import PeakMeter, check_measurable
from ckconf.memory.results import Measurement, Phase
from ckconf.memory.state import clear_gradients, preserved
from ckconf.memory.step import Step, build_optimizer, check_arguments, device_of, run_step
from ckconf.memory.trial import Trial

_MOST_STEPS = 4


def measure(model: nn.Module, step: Step, policy: Any = None) -> Measurement:
    """What the allocator held during a real steady-state step, on the model's device.

    `policy` is whatever `load_policy` takes; `None` is the model as it is. The step runs until the optimizer
    has its state and the regions have passed their first checks: one to four times. Then weights, gradients,
    buffers, wrappers and random state are put back, from copies that are not counted.
    """
    check_arguments(model, step)
    trial = Trial.of(model, policy)
    check_measurable(device_of(model, step.batch))
    with preserved(model, step.batch), trial.on(model) as regions:
        optimizer = build_optimizer(model, step)
        # Ranks must all run as many steps, and DDP rebuilds its buckets in the second or third.
        in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        for _ in range(_MOST_STEPS):
            measurement, steady = _measure_once(model, step, optimizer, regions)
            if steady and not in_lockstep:
                break
    return measurement


def _measure_once(
    model: nn.Module, step: Step, optimizer: torch.optim.Optimizer | None, regions: list[runtime.Region]
) -> tuple[Measurement, bool]:
    learning = []

    def mark(phase: Phase) -> None:
        meter.mark(phase)
        if phase == "backward":
            learning.extend(region for region in regions if region.learning)

    meter = PeakMeter(model, step.batch, optimizer)
    before = sum(meter.held_storages().values())
    with meter:
        run_step(model, step, optimizer, mark)
        clear_gradients(model, step.batch)
    return meter.measurement, not learning and sum(meter.held_storages().values()) == before
