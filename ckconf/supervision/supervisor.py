"""Decides which batches to estimate, where the meter's stretches end, and which step to compare."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from torch import nn

from ckconf import runtime, transform
from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.memory import Limits, Step, check_measurement
from ckconf.memory.stacks import obstacle_in
from ckconf.memory.step import in_trial
from ckconf.policy import Policy, PolicyLike, format_size, load_policy
from ckconf.supervision.batches import CallLoss, Extents, SkippedBatch, elements_of, without_floats
from ckconf.supervision.cache import Cache
from ckconf.supervision.forecaster import Forecaster, NoEstimate
from ckconf.supervision.gradients import Gradients
from ckconf.supervision.installation import Installation
from ckconf.supervision.meter import RunMeter
from ckconf.supervision.planning import Planning
from ckconf.supervision.record import Record
from ckconf.supervision.training import Training

# The optimizer makes its state in the first step, DDP rebuilds its buckets in the second, and in both the
# regions check their recomputation.
_UNSTEADY_STEPS = 2
_MOST_UNSTEADY_STEPS = 8
_MUCH_LARGER = 1.25  # a step with such a batch is compared with its estimate in place of an earlier one
_CALLS_IN_A_STRETCH = 32  # with gradients off. A CPU's profiler keeps every allocation until a stretch ends.


@dataclass
class _RealStep:
    """An optimizer's step, known by its largest batch."""

    largest: Step
    elements: int
    is_learning: bool  # the regions were still checking themselves as it began
    is_compared: bool
    measured_bytes: int = 0


def _may_be_decoding(step: Step) -> bool:
    return isinstance(step.loss, CallLoss) and not step.gradients


def _is_under_way(step: Step) -> bool:
    """Whether the step's earlier calls have already run."""
    return _calls_in(step) > 1


def _calls_in(step: Step) -> int:
    return len(step.loss.modules) if isinstance(step.loss, CallLoss) else 1


class Supervisor:
    """A trainer calls `start`; `before_batch` for each batch, and `end_step` after each step; and `finish`.

    Any of them raises `BudgetError` if a limit is not met, and the policy then comes off. `worst_case` is
    estimated in place of the trainer's own batches. With `planning`, the policy is planned on those.
    """

    def __init__(
        self,
        policy: PolicyLike | None,
        *,
        worst_case: Step | None = None,
        offload_dir: str | PathLike[str] | None = None,
        planning: Planning | None = None,
    ) -> None:
        if worst_case is not None and not isinstance(worst_case, Step):
            raise CkconfError(f"step must be a ckconf.Step(batch, loss), not {type(worst_case).__name__}.")
        self.policy = None if policy is None else load_policy(policy)
        self.worst_case, self._planning, self._offload_dir = worst_case, planning, offload_dir
        self.hooks = ExitStack()  # what the trainer's adapter undoes when supervision ends
        self.record = Record(Policy())
        self.unreported_calls: Callable[[], Step | None] = lambda: None  # is asked as each step ends
        self.is_steady = False  # a step that is like all later ones has run
        self._is_started = self._is_paused = False

    @property
    def is_active(self) -> bool:
        """False too while an estimate runs the trainer's code."""
        return self._is_started and not in_trial()

    def start(
        self, training: Training, record: Record | None = None, *, obstacle: str | None = None
    ) -> transform.Handle | None:
        """Puts the policy on the first model. `obstacle` is why no step can be estimated, if none can."""
        self.stop()
        if self.policy is None:
            return None
        self.training, self.record = training, (record := record or Record(self.policy))
        self._installation = Installation(training, record, self._offload_dir)
        self._forecaster = Forecaster(self._installation, self._planning)
        self._gradients = Gradients(training)
        self._state: tuple[tuple[int, int], int] = (0, 0), 0  # the optimizers' bytes, and when they were read
        self._is_started, self.is_steady, self._saw_a_batch = True, False, False
        self._steps = self._calls = self._compared_elements = 0
        self._step: _RealStep | None = None  # the one that is under way
        self._uncompared: _RealStep | None = None
        self._cache: Cache | None = None
        training.worst_case, self._device = self.worst_case, training.device
        estimates = bool(record.forecasts) if training.is_own else self.worst_case is None
        self._estimates = {True: estimates, False: estimates}  # by `Step.gradients`
        self._owes_tolerance = self.policy.validate.tolerance is not None or training.is_own
        if self.is_limited or self._owes_tolerance or record.is_published:
            record.meter = RunMeter(training, is_thorough=self.is_limited, prelude=record.prelude)
        obstacle = obstacle_in([training.root]) or obstacle
        with self._guarded():
            self._installation.check_rules()
            handle, *_ = self._installation.apply(training.models, awaits_plan=self._planning is not None)
            if obstacle is not None:
                self._go_without_estimate(f"{obstacle}.")
            elif self.worst_case is not None:
                self._validate(self.worst_case, Extents.of(self.worst_case))
        self._open()
        return handle

    def add_model(self, model: nn.Module) -> None:
        """For one more that gradients pass through. Call it before that model's forward."""
        with self._guarded():
            self.training.add_model(model)
            self._installation.apply([model])

    def reached_by_gradients(self, step: Step, frozen: Sequence[nn.Module]) -> list[nn.Module]:
        """Those of the `frozen` models that the step's gradients would pass through."""
        self._read()
        found = self._forecaster.reached_by_gradients(step, frozen)
        self._open()
        return found

    def before_batch(self, step: Step, *, has_fallback: bool = False, beside: int | None = None) -> None:
        """Estimates the batch if a limit may depend on it. The step's optimizer and others are filled in.

        With `has_fallback`, raises `NoEstimate` if the step cannot be traced, and expects another.
        `beside` is what `outside_bytes` was before the part of the step that has already run.
        """
        if not self.is_active:
            return
        if self.training.device != self._device and not self.training.is_own:
            self._follow_to_device()
        if not self.training.is_away(step):
            self._before(self._gradients.counted_in(step), has_fallback, beside)

    def _follow_to_device(self) -> None:
        """The models have moved, as after a check on the CPU. What was known is of the other device."""
        record = self.record
        if self._device.type != "cpu":
            self._read()
        self._device, self.is_steady = self.training.device, False
        self._step = self._uncompared = self._cache = None
        record.forecasts, record.compared = [], None
        if record.meter is not None:
            record.meter.stop()
            record.meter = RunMeter(self.training, is_thorough=self.is_limited, prelude=record.prelude)
        if self.worst_case is not None:
            self._validate(self.worst_case, Extents.of(self.worst_case))

    def _before(self, step: Step, has_fallback: bool = False, beside: int | None = None) -> None:
        begins_step = step.gradients and self._step is None
        self._calls += not step.gradients
        self._installation.is_untried &= not begins_step
        if begins_step or (self._step is None and self._calls % _CALLS_IN_A_STRETCH == 0):
            self._read()
        for model in () if _may_be_decoding(step) else self.training.models:
            runtime.reinstate(model)
        try:
            extents = self._extents(step) if self._wants_estimate(step) else None
            if extents and self.record.policy.validate.fits:
                self._tend_cache(step, extents)
            if extents and not self.record.covers(extents):
                self._validate(step, extents, has_fallback=has_fallback, beside=beside)
            elif begins_step and self.is_limited and not self.is_steady:
                self._check_again(step.batch)
        except SkippedBatch:
            self._saw_a_batch = True
        except NoEstimate:
            self._open(step.batch)  # the loss runs all the same
            raise
        else:
            if step.gradients:
                self._note_batch(step)
        self._open(step.batch)
        if begins_step and self._steps == 1 and self.record.meter:
            self.record.meter.forgive(self.training.bucket_bytes)  # DDP now builds its buckets again

    def end_step(self) -> None:
        if not self.is_active:
            return
        reading = self.record.meter.close() if self.record.meter else None
        if (unreported := self.unreported_calls()) and self._step:
            like = self._step.largest
            unreported = replace(unreported, accumulate=like.accumulate, late_zero_grad=like.late_zero_grad)
            self._before(unreported)  # its own gradients are there now, and were not as it began
            self._read()
        ended, self._step = self._step, None
        self._gradients.end_step()
        self._forecaster.has_stepped = True
        with self._guarded(publishes=not self.is_steady):
            if self._estimates[True] and not self._saw_a_batch:
                self._go_without_estimate("the trainer called neither its loss function nor the model.")
            has_waited = bool(ended and self._planning and self._planning.waits)
            if ended and self._planning and has_waited:
                self._planning.waits = ended.is_compared = False  # it ran under another policy
                self._validate(ended.largest, self._extents(ended.largest))
            elif self._steps == 0 and self.training.has_several:
                self._forecaster.check_saving()
            self._steps += 1
            try:
                self.record.check_reading(reading, is_step=True)
            except BudgetError as error:
                # A step from before the plan says nothing of what that plan's estimate misses.
                if not has_waited and not (
                    ended
                    and reading
                    and self._forecaster.plans_for_unseen_bytes(ended.largest, reading.peak_bytes)
                ):
                    raise
                self.is_steady, self._uncompared = False, None
                self.record.overrun = BudgetError(f"{error} Training went on under a new plan.")
                self.record.inform(str(self.record.overrun))
                self.record.publish()
            else:
                self._note_step(ended, reading.step_bytes if reading else None)
        self._open()

    def finish(self, *, is_compiled: bool = False) -> None:
        """Makes the last checks. A record that is published goes on measuring until it is closed."""
        if not self.is_active:
            return
        self._read()
        with self._guarded():
            self._compare()
            self._name_what_is_unchecked()
            is_compiled |= any(map(transform.is_compiled, self.training.models))  # such code counts no calls
            self._installation.report(counts_calls=not (is_compiled or self.training.is_own))
        self.pause()

    def pause(self) -> None:
        """Ends a training or an evaluation, which another evaluation may follow."""
        if not self.is_active:
            return
        self._read()
        self.record.facts["only_evaluates"] = not (self._steps or self._saw_a_batch)
        self.record.publish()
        self._is_started, self._step = False, None
        self.hooks.close()
        if self.record.is_published and (self.is_limited or self.training.device.type != "cpu"):
            self._open()
        else:
            self.stop()
        self._is_paused = True

    def interrupt(self) -> None:
        """For an exception in the trainer. A script may catch that, and what follows is of the run too."""
        if not self.record.is_published:
            return self.stop()
        with suppress(BudgetError, CkconfWarning):  # the record has that
            self.pause()

    def resume(self) -> bool:
        """Goes on after `pause` or `finish`, with the same policy or plan. False if it was stopped."""
        if not self._is_paused:
            return False
        self._is_started, self._is_paused, self._state = True, False, ((0, 0), 0)
        if self.is_limited and not self.record.is_published:
            self.record.meter = RunMeter(self.training, is_thorough=True)
        self._open()
        return True

    def stop(self) -> None:
        """Ends supervision with no more checks, and leaves the policy on."""
        self._is_started, self._is_paused, self._step, self._uncompared = False, False, None, None
        self.hooks.close()
        if self.record.meter is not None:
            self.record.meter.stop()

    def give_up_measuring(self, reason: str) -> None:
        if self.record.meter is not None:
            self.record.meter.give_up(reason)

    @property
    def is_limited(self) -> bool:
        return self._planning is not None or Limits(self.record.policy).bound_memory

    def _is_first(self, step: Step) -> bool:
        """Where a loop has several models, each call that joins the first step makes that step anew."""
        return step.gradients and ((self._steps == 0 and _is_under_way(step)) or self.record.highest is None)

    def _wants_estimate(self, step: Step) -> bool:
        planning = self._planning
        if planning and (planning.waits or not (planning.count or step.gradients or planning.limits)):
            return False
        return self._estimates[step.gradients] and (self.is_limited or self._is_first(step))

    def _extents(self, step: Step) -> Extents:
        idle_bytes = self._gradients.bytes_beside(step)
        if self._steps and not step.gradients:
            if (moment := (self._steps, len(self.training.optimizers))) != self._state[0]:
                self._state = moment, self.training.optimizer_bytes
            idle_bytes += self._state[1]
        elif step.gradients and not self.training.is_own:
            idle_bytes += self.training.idle_state_bytes(step)
        return Extents.of(step, idle_bytes, 0 if self.training.is_own else self.training.setup(step))

    def _validate(
        self, step: Step, extents: Extents, *, has_fallback: bool = False, beside: int | None = None
    ) -> None:
        self._read()  # a trace's own allocations are not the run's
        is_first, known = self._is_first(step), self.record.highest
        # Earlier calls of the step have left their activations, which the estimate counts too.
        if beside is None:
            beside = known.beside if _is_under_way(step) and known else self.outside_bytes(step.batch)
        with self._guarded():
            try:
                forecast = self._forecaster.validate(step, extents, beside, is_first=is_first)
                if is_first and not self.training.has_several:
                    self._forecaster.check_saving()
                # On several ranks a trial step would run collectives out of turn.
                if step is self.worst_case and self._owes_tolerance and forecast.estimate.world_size == 1:
                    self._forecaster.check_by_trial(step, forecast)
                    self._owes_tolerance = False
            except NoEstimate as error:
                if has_fallback:
                    raise
                self._go_without_estimate(str(error), gradients=step.gradients)

    def _tend_cache(self, step: Step, extents: Extents) -> None:
        if self._cache is None:
            self._cache = Cache(self.training.device)
        is_for_another = self._cache.is_for_another(extents, step.gradients, _may_be_decoding(step))
        if is_for_another and (not self.is_steady or self.record.is_tight or not self.record.covers(extents)):
            stranded = self._cache.empty()
            if self._step is None:
                self.record.stranded_bytes = stranded
                if not step.gradients and self.record.covers(extents):  # or it is about to be estimated
                    with self._guarded():
                        self.record.check_evaluation()

    def _check_again(self, batch: Any) -> None:
        """The first steps leave more on the device, such as the script's variables."""
        if known := None if self._planning else self.record.highest:
            known.beside = max(known.beside, self.outside_bytes(batch))
            with self._guarded(), warnings.catch_warnings(action="ignore", category=CkconfWarning):
                self.record.check_forecast(known)
                self.record.check_evaluation()

    def outside_bytes(self, batch: Any = None) -> int:
        """What the device now holds that no estimate counts."""
        return self.record.meter.outside_bytes(self.training, batch) if self.record.meter else 0

    def _go_without_estimate(self, reason: str, *, gradients: bool = True) -> None:
        record, limits = self.record, Limits(self.record.policy)
        if gradients and self._planning and not self._planning.count:
            raise CkconfError(f"budget= needs an estimate to plan from: {reason} Choose a policy with ckpt=.")
        self._estimates |= {gradients: False, False: False}
        what = "training" if gradients else "evaluation and generation go"
        record.unchecked.append(f"{what} without an estimate: {reason}")
        if gradients and limits.stated:
            later = " The run will be measured." if limits.bound_memory else ""
            record.warn(
                f"{record.policy.source}: unchecked: {limits.stated}, before training: {reason}{later}"
            )
        else:
            record.inform(record.unchecked[-1])

    def _note_batch(self, step: Step) -> None:
        self._saw_a_batch, elements, current = True, elements_of(step.batch), self._step
        # Held whole, this batch would add to the next one's peak.
        step = replace(step, batch=without_floats(step.batch))
        if current is None:
            is_learning = not self.is_steady and any(each.learning for each in self._installation.regions)
            current = self._step = _RealStep(step, elements, is_learning, is_compared=not self.is_steady)
        if (elements, _calls_in(step)) > (current.elements, _calls_in(current.largest)):
            current.largest, current.elements = step, elements
        if step.accumulate > current.largest.accumulate:
            current.largest = replace(current.largest, accumulate=step.accumulate)
        current.is_compared |= elements > _MUCH_LARGER * self._compared_elements

    def _note_step(self, ended: _RealStep | None, measured_bytes: int | None) -> None:
        """An early step stands in until a steady one has been measured."""
        if ended and ended.is_compared:
            self._compared_elements = ended.elements
            if measured_bytes:
                ended.measured_bytes, self._uncompared = measured_bytes, ended
        is_unsteady = self._steps <= _UNSTEADY_STEPS or (ended is not None and ended.is_learning)
        self.is_steady |= not is_unsteady or self._steps >= _MOST_UNSTEADY_STEPS
        if self.is_steady:
            self._compare()

    def _compare(self) -> None:
        """Sets the step that was measured last beside its estimate."""
        step, self._uncompared = self._uncompared, None
        if step is None or not (self._owes_tolerance or self.record.is_published or self.training.is_own):
            return
        forecast = self._forecaster.of_measured(step.largest) if self._estimates[True] else None
        self.record.compared = forecast, step.measured_bytes
        self.record.publish()
        if forecast and self._owes_tolerance:
            self._owes_tolerance = False
            check_measurement(self.record.policy, forecast.estimate.peak_bytes, step.measured_bytes)

    def _name_what_is_unchecked(self) -> None:
        record, meter, source = self.record, self.record.meter, self.record.policy.source
        if self._owes_tolerance and record.policy.validate.tolerance is not None:
            record.warn(f"{source}: unchecked: validate.tolerance. No step was estimated and measured.")
        if meter is None or not (rooms := Limits(record.policy).rooms.values()):
            return
        gap, step = meter.gap, record.highest
        if meter.peak_bytes is None and any(room.spare(meter.earlier_peak_bytes) < 0 for room in rooms):
            gap = meter.gap = gap or (
                f"the device's counter was at {format_size(meter.earlier_peak_bytes)} before training. "
                "Call torch.cuda.reset_peak_memory_stats() first"
            )
        if gap:
            record.unchecked.append(f"the measured peak: {gap}.")
            is_blind = meter.peak_bytes is None and (step is None or step.is_partial)
            (record.warn if is_blind else record.inform)(f"{source}: unchecked: {record.unchecked[-1]}")

    def _open(self, batch: Any = None) -> None:
        if (meter := self.record.meter) and (self._step or not self.training.is_own):
            meter.workspace_bytes = max((each.workspace_bytes for each in self.record.forecasts), default=0)
            meter.open(
                batch,
                is_step=self._step is not None,
                is_compared=self._step is not None and self._step.is_compared,
            )

    def _read(self) -> None:
        """Ends the stretch that is being measured, and holds it to the limits."""
        if (meter := self.record.meter) is not None:
            with self._guarded(publishes=False):
                self.record.check_reading(meter.close(), is_step=self._step is not None)

    @contextmanager
    def _guarded(self, *, publishes: bool = True) -> Iterator[None]:
        try:
            yield
        except (NoEstimate, SkippedBatch):
            raise
        except (CkconfError, CkconfWarning) as error:
            self.stop()
            self._installation.remove()
            self.record.fail(error)
            raise
        if publishes:
            self.record.publish()
