"""What is known of a run: its estimates and its measurements, judged by its limits."""

import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch.distributed as dist

from ckconf.errors import BudgetError, CkconfWarning, RecomputeError
from ckconf.memory import Estimate, Limits
from ckconf.memory.limits import Adviser, Fit
from ckconf.policy import Policy, format_size
from ckconf.report.documents import estimate_document, peaks_document
from ckconf.report.json_text import Document
from ckconf.report.messages import say
from ckconf.supervision.batches import Extents
from ckconf.supervision.meter import Reading, RunMeter
from ckconf.supervision.prelude import Prelude

_FIXED = ("parameters", "optimizer state")
_RAN_OUT = "the device ran out of memory, so the run is not known to fit."
_GRADIENTS_OFF = " This is with gradients off, in evaluation or generation: give that a smaller batch."
_MARGIN = 1.25  # on a bound for a larger batch, which may fragment the allocator's cache otherwise


@dataclass(kw_only=True)
class Forecast:
    """The estimates of one batch."""

    extents: Extents
    estimate: Estimate
    on_card: Estimate  # for the card that `validate.fits` names; with none, the same estimate
    baseline: Estimate | None = None
    beside: int = 0  # what else was on the device
    gradients: bool = True
    is_early: bool = False  # it is from before the optimizers had made their state
    is_partial: bool = False  # it is of the models' calls, and not of the trainer's loss
    remedy: str = ""  # that the step's loss knows of, should it not fit

    @cached_property
    def workspace_bytes(self) -> int:
        """What a GPU's allocator counts beyond the tensors: the libraries' workspaces, and whole blocks."""
        reservation = self.estimate.reservation
        return max(reservation.allocated_bytes - self.estimate.peak_bytes, 0) if reservation else 0


class Record:
    """With `publish`, it hands that its report at each change, and prints its warnings itself."""

    def __init__(
        self, policy: Policy, publish: Callable[[Document], None] | None = None, *, strict: bool = False
    ) -> None:
        self.policy, self._publish, self.is_strict = policy, publish, strict
        self.rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)
        self.forecasts: list[Forecast] = []
        self.compared: tuple[Forecast | None, int] | None = None  # a step's estimates, and its measured peak
        self.meter: RunMeter | None = None
        self.prelude: Prelude | None = None  # if what the process did before training is of the run
        self.facts: Document = {}  # of the models, and what the policy does to them
        self.stranded_bytes = 0  # free, but between tensors that last, so that the allocator cannot return it
        self.unchecked: list[str] = []
        self._peak_is_in_a_step: bool | None = None
        self._warnings: list[str] = []
        self._is_closed = False
        self._failure: BaseException | None = None
        self.overrun: BudgetError | None = None  # after which training went on, under another plan

    @property
    def is_published(self) -> bool:
        return self._publish is not None

    @property
    def first(self) -> Forecast | None:
        """Of the first step, with all the calls that have joined it."""
        return next((each for each in reversed(self.forecasts) if each.baseline), None)

    @property
    def highest(self) -> Forecast | None:
        """Of the training steps."""
        steps = (each for each in self.forecasts if each.gradients)
        return max(steps, key=lambda each: each.estimate.peak_bytes, default=None)

    def limits(self, forecast: Forecast) -> Limits:
        stranded = 0 if forecast.gradients else self.stranded_bytes
        return Limits(self.policy, forecast.beside + self._idle_bytes(forecast), stranded)

    def _idle_bytes(self, forecast: Forecast) -> int:
        """An estimate with gradients off knows nothing of the training steps, and of what they will leave."""
        step = self.highest if forecast.is_early and not forecast.gradients else None
        return forecast.extents.idle_bytes + (step.estimate.by_kind.get("optimizer state", 0) if step else 0)

    @property
    def is_tight(self) -> bool:
        """Whether some batch takes over half of the capacity."""
        rooms = ((each, self.limits(each).capacity()) for each in self.forecasts)
        return any(room and room.spare(2 * each.on_card.peak_bytes) < 0 for each, room in rooms)

    def covers(self, extents: Extents) -> bool:
        """Whether an estimate at hand shows that such a batch is within the limits."""
        return any(self._bounds(each, extents) for each in self.forecasts)

    def _bounds(self, forecast: Forecast, extents: Extents) -> bool:
        """No step's memory grows faster than the square of its batch."""
        growth, more = (
            extents.growth(forecast.extents),
            max(extents.idle_bytes - self._idle_bytes(forecast), 0),
        )
        if growth == float("inf") or (growth == 1 and not more):
            return growth == 1
        factor, host = _MARGIN * growth**2, self.policy.validate.host
        for key, room in self.limits(forecast).rooms.items():
            found = forecast.on_card if key == "fits" else forecast.estimate
            fixed = sum(found.by_kind.get(kind, 0) for kind in _FIXED)
            if room.spare(int(more + fixed + factor * (room.taken_by(found) - fixed))) < 0:
                return False
        return host is None or factor * forecast.on_card.host_bytes <= host

    def check_forecast(self, forecast: Forecast, advise: Adviser | None = None) -> None:
        try:
            self.limits(forecast).check_estimate(forecast.estimate, lambda _: forecast.on_card, advise)
        except BudgetError as error:
            if forecast.gradients and not forecast.remedy:
                raise
            raise BudgetError(
                f"{error}{'' if forecast.gradients else _GRADIENTS_OFF}{forecast.remedy}"
            ) from None

    def check_evaluation(self) -> None:
        """Again, once more is known of what training leaves on the device."""
        for forecast in self.forecasts:
            if not forecast.gradients:
                self.check_forecast(forecast)

    def check_reading(self, reading: Reading | None, *, is_step: bool) -> None:
        """Holds a stretch of the real run to the limits."""
        if self.meter is None:
            return
        limits, step = Limits(self.policy), self.highest
        limits.check_host(self.meter.host_bytes, "measured")
        if is_step or self.forecasts:  # by now a plan has set the limits, and the workspaces are known
            self.check_before_training()
        if self.meter.ran_out and _RAN_OUT not in self.unchecked:
            self.unchecked.append(_RAN_OUT)
            self.publish()
            if limits.rooms:
                self.warn(f"{self.policy.source}: {_RAN_OUT}")
        if reading is None:
            return
        if reading.peak_bytes == self.meter.peak_bytes:
            self._peak_is_in_a_step = is_step
            self.publish()
        if not is_step:
            context = "It came between steps, as in evaluation, generation or saving."
        elif step is not None:
            context = (
                f"The estimate was {format_size(step.estimate.peak_bytes)}, so the step holds memory that it "
                "cannot see, such as a loss outside the model, or a second forward."
            )
        else:
            context = "It came in a training step."
        more_on_card = step.on_card.peak_bytes - step.estimate.peak_bytes if step and is_step else 0
        limits.check_measured(reading.peak_bytes, more_on_card, context)

    def check_before_training(self) -> None:
        limits = Limits(self.policy)
        if self.meter and limits.rooms and (peak := self.meter.take_prelude()):
            limits.check_measured(peak, 0, "It came before training, as in loading or in caching.")

    def close(self) -> None:
        """Ends the measuring, and checks what has run since the last step."""
        if self.meter is not None:
            self.meter.stop()
            try:
                reading = self.meter.close()
                self.check_reading(reading, is_step=reading is not None and reading.is_step)
            except (BudgetError, CkconfWarning) as error:
                self.fail(error)
        self._is_closed = True
        self.publish()

    def inform(self, message: str) -> None:
        self.informer()(message)

    def informer(self) -> Callable[[str], None]:
        """Writes to standard error as it is now, and so is still heard while an estimate mutes that."""
        file = sys.stderr
        return lambda message: say(f"ckconf: {message}", file) if self.rank == 0 else None

    def warn(self, message: str) -> None:
        if self.is_strict:
            raise CkconfWarning(message)
        if message not in self._warnings:
            self._warnings.append(message)
            if self.is_published:
                self.inform(f"warning: {message}")
            else:
                warnings.warn(message, CkconfWarning, stacklevel=3)

    def fail(self, error: BaseException) -> None:
        """The failure is reported even if the script catches it."""
        self._failure = self._failure or error
        self.publish()

    def withdraw_failure(self) -> None:
        """For one that the trainer answers by starting again."""
        self._failure = None
        self.publish()

    def publish(self) -> None:
        """Until it is closed the run is not said to fit, since the process may end with a stretch unread."""
        if self._publish is not None:
            report = self.report()
            is_open = report["fits"] and not self._is_closed
            self._publish(report | {"fits": None, "spare_bytes": None} if is_open else report)

    def report(self) -> Document:
        """This rank's figures, as `report.summary` reads them."""
        failure = self._failure or self.overrun
        return {
            "rank": self.rank,
            "error": failure and f"{'strict=true: ' * isinstance(failure, Warning)}{failure}",
            "is_bad_input": not isinstance(failure, BudgetError | RecomputeError | CkconfWarning | None),
            "warnings": self._warnings,
            **self.facts,
            **self._estimated(),
            **self._measured(),
        }

    def _estimated(self) -> Document:
        """Of the step that was measured, or else of the first. `fits` is of every figure of the run."""
        shown = (self.compared and self.compared[0]) or self.first
        estimate, baseline = (shown.estimate, shown.baseline) if shown else (None, None)
        limits, spares = Limits(self.policy), []
        room = limits.capacity(estimate)
        for each in self.forecasts:
            own = self.limits(each)
            spares += [own.budget.spare(each.estimate.peak_bytes)] if own.budget else []
            spares += [Fit.of(fit, each.on_card).spare] if (fit := own.capacity(each.on_card)) else []
        if self.meter and (peak := self.meter.peak_bytes) is not None:
            spares += [each.spare(peak) for each in limits.rooms.values()]
        is_unseen = self.meter and (
            self.meter.ran_out or self.meter.gap or (self.unchecked and not self.meter.peak_bytes)
        )
        if is_unseen and min(spares, default=0) >= 0:
            spares = []
        without_gradients = [each for each in self.forecasts if not each.gradients]
        return {
            **peaks_document(estimate, baseline, limits.budget),
            "reserve_bytes": limits.reserve if limits.budget or room else None,
            "card": room and room.card,
            "capacity_bytes": room and room.capacity,
            "fits": min(spares) >= 0 if spares else None,
            "spare_bytes": min(spares, default=None),
            "validated_peak_bytes": self.highest and self.highest.estimate.peak_bytes,
            "evaluation_peak_bytes": max(
                (each.estimate.peak_bytes + self.limits(each).beside for each in without_gradients),
                default=None,
            ),
            "estimate_is_partial": bool(shown and shown.is_partial),
            "estimate": shown and estimate_document(shown.estimate),
            "unchecked": self.unchecked,
        }

    def _measured(self) -> Document:
        meter, peak = self.meter, self.meter and self.meter.peak_bytes
        unread = "no step was completed, or none raised the peak that the device's counter had before"
        return {
            "measured_peak_bytes": peak,
            "measured_step_bytes": self.compared and self.compared[1],
            "peak_is_in_a_step": self._peak_is_in_a_step,
            "measured_reserved_bytes": meter and meter.reserved_bytes,
            "measured_by_device": dict(meter.by_device) if meter and peak else None,
            "host_bytes": meter and meter.host_bytes,
            "disk_bytes": meter and meter.disk_bytes,
            "unmeasured_because": (meter and meter.gap) or (None if peak else unread),
        }
