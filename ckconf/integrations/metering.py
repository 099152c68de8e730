"""Measures a trainer's own first steps."""

import atexit
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from ckconf import runtime
from ckconf.errors import CkconfError
from ckconf.integrations.steps import Together
from ckconf.memory import Measurement, PeakMeter

# The optimizer makes its state in the first step, DDP rebuilds its buckets in the second, and in both the
# regions check their recomputation.
_UNSTEADY_STEPS = 2
_MOST_STEPS = 8


class StepMeter:
    """Measures each step until one is like all later ones. `measurement` is the latest."""

    _running: ClassVar["StepMeter | None"] = None  # a CPU has one profiler

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], *, is_in_ddp: bool) -> None:
        """With `is_in_ddp`, the wrapper is out of sight, and its buckets are as large as the gradients."""
        self.measurement: Measurement | None = None
        self.obstacle = "no step was completed"  # why there is no measurement
        self.steps = 0
        self.is_done = False
        self._model = model
        self._buckets = is_in_ddp * sum(each.nbytes for each in model.parameters() if each.requires_grad)
        self._optimizer: Any = Together(optimizers)
        self._meter: PeakMeter | None = None

    def begin(self, batch: Any) -> None:
        """Does nothing within a step."""
        if self.is_done or self._meter is not None:
            return
        StepMeter.abandon_any()  # its training ended in an exception
        self._thread = threading.get_ident()
        self._is_learning = any(region.learning for region in runtime.regions(self._model))
        try:
            self._meter = PeakMeter(self._model, batch, self._optimizer).__enter__()
        except CkconfError as error:
            self.obstacle = str(error).rstrip(".")
        else:
            StepMeter._running = self

    def end(self) -> None:
        meter = self.abandon()
        self.steps += 1
        if meter is not None:
            found = meter.measurement
            by_device = {name: peak + self._buckets for name, peak in found.by_device.items()}
            self.measurement = replace(
                found, peak_bytes=found.peak_bytes + self._buckets, by_device=by_device
            )
        is_steady = meter is not None and self.steps > _UNSTEADY_STEPS and not self._is_learning
        self.is_done = is_steady or self.steps >= _MOST_STEPS

    def restart(self) -> None:
        """For a new policy."""
        self.steps, self.is_done, self.measurement = 0, False, None

    def abandon(self) -> PeakMeter | None:
        """Stops measuring, and gives the meter if one was running."""
        meter, self._meter = self._meter, None
        if StepMeter._running is self:
            StepMeter._running = None
        if meter is None or self._thread != threading.get_ident():  # a profiler ends with its thread
            return None
        meter.__exit__(None, None, None)
        return meter

    @staticmethod
    def abandon_any() -> None:
        if StepMeter._running is not None:
            StepMeter._running.abandon()


atexit.register(StepMeter.abandon_any)
