"""`measure`: the memory of a real step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ckconf import runtime
from ckconf.devices.gauges import check_measurable, empty_cache, peak_counters_kept
from ckconf.memory.casting import outside_autocast
from ckconf.memory.meter import PeakMeter
from ckconf.memory.preservation import preserved
from ckconf.memory.results import Measurement, Phase
from ckconf.memory.state import clear_gradients, leaves_of, nodes_behind
from ckconf.memory.step import Step, build_optimizer, check_arguments, device_of, loss_in, run_step
from ckconf.memory.trial import Trial

_MOST_STEPS = 4


def measure(model: nn.Module, step: Step, policy: Any = None) -> Measurement:
    """What the allocator held during a real steady-state step, on the model's device.

    `policy` is whatever `load_policy` takes; `None` is the model as it is. The step runs until the optimizer
    has its state and the regions have passed their first checks: one to four times. Then weights, gradients,
    buffers, wrappers, random state and a GPU's peak counters are put back, from copies that are not counted.
    """
    check_arguments(model, step)
    trial = Trial.of(model, policy)
    device = device_of(model, step.batch)
    check_measurable(device)
    empty_cache(device)
    with (
        peak_counters_kept(device),
        torch.inference_mode(False),
        outside_autocast(step, device) as step,
        preserved(model, step),
        _outsiders_spared(step) as step,
        trial.on(model) as regions,
    ):
        optimizer = build_optimizer(model, step)
        # Ranks must all run as many steps, and DDP rebuilds its buckets in the second or third.
        in_lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        found = []
        for index in range(_MOST_STEPS):
            measurement, steady = _measure_once(model, step, optimizer, regions, is_first=index == 0)
            found.append(measurement)
            # In the first step on an accelerator, its libraries take their workspaces.
            if steady and not in_lockstep and (index or device.type == "cpu"):
                break
    # A collective's thread may be slow to let go of a buffer, which only ever adds to a step's peak.
    last = min(found[-2:], key=lambda each: each.peak_bytes) if in_lockstep else found[-1]
    return replace(last, host_bytes=max(each.host_bytes for each in found))


@contextmanager
def _outsiders_spared(step: Step) -> Iterator[Step]:
    """The loss may reach weights past all that is preserved, as in a library. They keep their gradients."""
    # Weakly, since a leaf may be an activation that the step has detached.
    gradients = WeakIdKeyDictionary()
    searched = False

    def loss(model: nn.Module, batch: Any) -> Any:
        nonlocal searched
        result = step.loss(model, batch)
        if step.gradients and not searched:
            searched = True
            for leaf in (node.variable for node in leaves_of(nodes_behind([loss_in(result)]))):
                gradients[leaf], leaf.grad = leaf.grad, None
        return result

    try:
        yield replace(step, loss=loss)
    finally:
        for leaf, gradient in gradients.items():
            leaf.grad = gradient


def _measure_once(
    model: nn.Module,
    step: Step,
    optimizer: torch.optim.Optimizer | None,
    regions: list[runtime.Region],
    is_first: bool,
) -> tuple[Measurement, bool]:
    learning: list[runtime.Region] = []

    def mark(phase: Phase) -> None:
        meter.mark(phase)
        if phase == "backward":
            learning.extend(region for region in regions if region.learning)

    meter = PeakMeter(nn.ModuleList([model, *step.others]), step.batch, optimizer)
    before = meter.held_storages()
    with meter:
        run_step(model, step, optimizer, mark)
        clear_gradients(model, (step.batch, step.others))
    after = meter.held_storages()
    # A tensor that the first step replaces is not freed, since we hold it to put it back.
    unchanged = after == before if is_first else sum(after.values()) == sum(before.values())
    return meter.measurement, unchanged and not learning
