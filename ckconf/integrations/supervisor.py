"""What the callbacks and `ckconf run` share: apply a policy, estimate batches, and measure real steps."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from ckconf import runtime, transform
from ckconf.api import stated_limits
from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.integrations.isolation import autocast_dtype, isolated, variables_restored
from ckconf.integrations.limits import check_real_step, has_memory_limit, with_less_room
from ckconf.integrations.metering import StepMeter
from ckconf.integrations.steps import (
    Call,
    CallLoss,
    CallWatcher,
    Extents,
    SkippedBatch,
    bytes_beside,
    extents_of,
    optimizer_like,
    unwrapped,
)
from ckconf.memory import Estimate, Step, Validation, check_estimate, check_measurement, estimate, measure
from ckconf.memory.step import device_of
from ckconf.policy import Policy, PolicyLike, format_size, load_policy
from ckconf.report.messages import say
from ckconf.transform import Assignment, Handle, assign, idle_notes, install
from ckconf.transform.own_checkpointing import all_own_checkpointing


class NoEstimate(CkconfError):
    """The step cannot be traced."""


class Supervisor:
    """A trainer calls `start`; in each step `before_forward` for each batch, then `end_step`; and `finish`.

    Any of them raises `BudgetError` if a limit is not met, and the policy then comes off.
    """

    def __init__(
        self, policy: PolicyLike | None, step: Step | None, offload_dir: str | PathLike[str] | None
    ) -> None:
        if step is not None and not isinstance(step, Step):
            raise CkconfError(f"step must be a ckconf.Step(batch, loss), not {type(step).__name__}.")
        self.has_policy = policy is not None
        self.policy = Policy() if policy is None else load_policy(policy)
        self.worst_case = step
        self.handle: Handle | None = None
        self.hooks = ExitStack()  # what the trainer's adapter undoes when supervision ends
        self.is_active = False
        self.estimate: Estimate | None = None
        self.baseline: Estimate | None = None
        self.on_card: Estimate | None = None  # for the card that `validate.fits` names
        self._known: tuple[Extents, Validation] | None = None  # which may spare the measured step a trace
        self._offload_dir = offload_dir
        self._meter: StepMeter | None = None

    def start(
        self,
        model: nn.Module,
        optimizers: Iterable[Any],
        *,
        others: Iterable[nn.Module] = (),
        loss_code: Iterable[Callable[..., Any]] = (),
        ddp_ranks: int = 1,
        obstacle: str | None = None,
    ) -> None:
        """Puts the policy on `model`.

        `others` are the models beside it, and `loss_code` the user's functions that an estimate will run.
        `obstacle` is why no step can be estimated, if none can.
        """
        self.stop()
        if not self.has_policy:
            return
        self.model, self.is_active = model, True
        self.estimate = self.baseline = self.on_card = None
        self.is_partial = False  # the estimate is of the model's call, and not of the trainer's loss
        self._optimizers = unwrapped(optimizers)
        self._optimizer = optimizer_like(self._optimizers, model)
        self._loss_code = list(loss_code)
        self._device = device_of(model)
        self._placement: dict[str, Any] = {
            "world_size": ddp_ranks,
            "parallel": "ddp" if ddp_ranks > 1 else None,
        }
        self.other_bytes = bytes_beside(model, others, self._device)
        self._largest: Extents = {}
        self._largest_in_step: Step | None = None
        self._measured_step: Step | None = None
        self.as_measured: Validation | None = None  # the estimates of the step that was measured
        self._saw_a_batch = False
        self._owes_tolerance = self.policy.validate.tolerance is not None
        self._wants_batches = self.worst_case is None
        self._meter = (
            StepMeter(model, self._optimizers, is_in_ddp=ddp_ranks > 1) if self._measures() else None
        )
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            obstacle = "no estimate follows FSDP1; it does follow FSDP2"
        with self._stopping_on_failure():
            self._apply()
            if obstacle is not None:
                self._go_without_estimate(f"{obstacle}.")
            elif self.worst_case is not None:
                self._validate(self.worst_case)

    def watch_calls(
        self, module: nn.Module, accumulate: int, when: Callable[[], bool] = lambda: True
    ) -> None:
        """Takes each training call of `module` for a batch, where the loss's code is out of reach."""

        def observe(call: Call) -> None:
            if when():
                autocast = autocast_dtype(self._device)
                self.before_forward(Step(call, CallLoss(module), autocast=autocast, accumulate=accumulate))

        hook = module.register_forward_pre_hook(CallWatcher(observe), prepend=True, with_kwargs=True)
        self.hooks.callback(hook.remove)

    def before_forward(self, step: Step, *, has_fallback: bool = False) -> None:
        """Validates the first batch, and each larger one. The step's optimizer is filled in here.

        With `has_fallback`, raises `NoEstimate` if the step cannot be traced, and expects another.
        """
        if self.is_active:
            runtime.reinstate(self.model)
        if not self.is_active or not (self._wants_batches or self._is_measuring):
            return
        # A third forward peaks no higher than the second.
        step = replace(step, optimizer=self._optimizer, accumulate=min(step.accumulate, 2))
        extents = extents_of(step.batch)
        larger = {key: extent for key, extent in extents.items() if extent > self._largest.get(key, -1)}
        if self._wants_batches and larger:
            try:
                with self._stopping_on_failure():
                    self._validate(step, has_fallback=has_fallback)
            except SkippedBatch:
                self._saw_a_batch = True
                return
            self._saw_a_batch = True
            self._largest |= larger
            self._wants_batches &= self._has_limits()
        rival = self._largest_in_step
        if self._is_measuring and (
            rival is None or extents_of(rival.batch)["elements"] < extents["elements"]
        ):
            self._largest_in_step = step
        self.begin_step(step.batch)

    def begin_step(self, batch: Any) -> None:
        """Starts to measure, unless the step has begun already."""
        if self.is_active and self._meter is not None:
            self._meter.begin(batch)

    def end_step(self) -> None:
        missed_it = self.is_active and self._wants_batches and not self._saw_a_batch
        if not (missed_it or (self.is_active and self._is_measuring)):
            return
        with self._stopping_on_failure():
            if missed_it:
                self._go_without_estimate("the trainer called neither its loss function nor the model.")
            if self._meter is not None and self._is_measuring:
                self._meter.end()
                self._measured_step, self._largest_in_step = self._largest_in_step, None
                if self._meter.is_done:
                    self._check_measured()

    def finish(self, *, is_compiled: bool = False) -> None:
        if not self.is_active:
            return
        with self._stopping_on_failure():
            if self._meter is not None and self._is_measuring:
                self._meter.abandon()
                self._check_measured()
            if not (is_compiled or transform.is_compiled(self.model)):  # compiled code counts no calls
                self._report_idle_regions()
        self.stop()

    def stop(self) -> None:
        """Ends supervision with no more checks, and leaves the policy on."""
        self.is_active = False
        self.hooks.close()
        if self._meter is not None:
            self._meter.abandon()

    def give_up_measuring(self, reason: str) -> None:
        if self._meter is not None:
            self._meter.obstacle, self._meter.is_done = reason, True
            with self._stopping_on_failure():
                self._check_measured()

    def inform(self, message: str) -> None:
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            say(f"ckconf: {message}", sys.stderr)

    def warn(self, message: str) -> None:
        warnings.warn(message, CkconfWarning, stacklevel=3)

    @property
    def _is_measuring(self) -> bool:
        return self._meter is not None and not self._meter.is_done

    def _measures(self) -> bool:
        return has_memory_limit(self.policy) or self._owes_tolerance

    def _has_limits(self) -> bool:
        return bool(stated_limits(self.policy))

    def _apply(self) -> None:
        self.as_measured, self._known = None, None
        self.assignment: Assignment = assign(self.model, self.policy)
        own = self.assignment.own_checkpointing
        for warning in self.assignment.warnings:
            if not (own.switches and warning.startswith(str(own))):  # trainers turn it on by default
                self.warn(f"{self.policy.source}: {warning}")
        self.handle = install(self.model, self.assignment, offload_dir=self._offload_dir)
        if own.switches:
            self.inform("the policy takes the place of the model's own checkpointing.")

    def _validate(self, step: Step, *, has_fallback: bool = False) -> None:
        if self._meter is not None:
            self._meter.abandon()  # it starts again with this batch, the largest so far
        try:
            self._hold_to_limits(step)
        except NoEstimate as error:
            if has_fallback:
                raise
            self._go_without_estimate(str(error))

    def _hold_to_limits(self, step: Step) -> None:
        is_first = self.estimate is None
        self._estimate(step, with_baseline=is_first or self.policy.validate.min_saving is not None)
        assert self.estimate is not None and self.baseline is not None
        policy, on_card = with_less_room(self.policy, self.other_bytes), self.on_card or self.estimate
        with self._others_named(), self._tracing(warns=is_first):
            check_estimate(policy, self.estimate, self.baseline, on_card=lambda _: on_card)
        # On several ranks a trial step would run collectives out of turn, so real steps are compared.
        if self._owes_tolerance and self.estimate.world_size == 1 and not self.is_partial:
            self._owes_tolerance = False
            with self._tracing(warns=False):
                measured = measure(self.model, step)
            check_measurement(self.policy, self.estimate.peak_bytes, measured.peak_bytes)

    def _estimate(self, step: Step, *, with_baseline: bool) -> None:
        with self._tracing():
            found = estimate(self.model, step, self.policy, **self._placement)
            if with_baseline:
                with all_own_checkpointing(self.model).off():
                    self.baseline = estimate(self.model, step, Policy(), **self._placement)
                self._known = extents_of(step.batch), Validation(estimate=found, baseline=self.baseline)
            if isinstance(card := self.policy.validate.fits, str):
                self.on_card = estimate(self.model, step, self.policy, target=card, **self._placement)
        self.estimate, self.is_partial = found, isinstance(step.loss, CallLoss)

    def _go_without_estimate(self, reason: str) -> None:
        self._wants_batches = False
        if limits := stated_limits(self.policy):
            later = " The first steps will be measured." if has_memory_limit(self.policy) else ""
            self.warn(f"{self.policy.source}: unchecked: {limits}, before training: {reason}{later}")
        else:
            self.inform(f"training without an estimate: {reason}")

    def _check_measured(self) -> None:
        assert self._meter is not None
        measurement, source = self._meter.measurement, self.policy.source
        if measurement is None:
            if has_memory_limit(self.policy) and (self.estimate is None or self.is_partial):
                self.warn(f"{source}: unchecked: the measured peak. {self._meter.obstacle}.")
        else:
            try:
                with self._others_named():
                    policy = with_less_room(self.policy, self.other_bytes)
                    check_real_step(policy, measurement, self.estimate, self.on_card)
            except BudgetError as error:
                if self._meter.steps > 1:
                    raise
                self.warn(f"{error} Only one step ran, and a first step is not like later ones.")
        if self._owes_tolerance:
            if measurement is not None and (like := self._estimate_of_measured_step()) is not None:
                check_measurement(self.policy, like.peak_bytes, measurement.peak_bytes)
            else:
                self.warn(f"{source}: unchecked: validate.tolerance. No step was estimated and measured.")

    def _estimate_of_measured_step(self) -> Estimate | None:
        """Sets `as_measured` too. The batch that was measured need not be one that was validated."""
        step = self._measured_step
        if step is None or self.estimate is None or self.worst_case is not None:
            return None
        if self._known and extents_of(step.batch) == self._known[0]:
            self.as_measured = self._known[1]
        elif self.as_measured is None:
            try:
                with self._tracing(warns=False):
                    found, baseline = (
                        estimate(self.model, step, each, **self._placement)
                        for each in (self.policy, Policy())
                    )
            except (NoEstimate, SkippedBatch):
                return None
            self.as_measured = Validation(estimate=found, baseline=baseline)
        return self.as_measured.estimate

    def _report_idle_regions(self) -> None:
        regions = runtime.regions(self.model)
        trained = {id(p) for each in self._optimizers for group in each.param_groups for p in group["params"]}
        # A teacher or an average of the weights may lie inside the model, and is meant to be idle.
        training = [r for r in regions if any(id(p) in trained for p in r.module.parameters())]
        for note in idle_notes(training or regions):
            self.warn(f"{self.policy.source}: {note}")

    @contextmanager
    def _tracing(self, *, warns: bool = True) -> Iterator[None]:
        """For code that calls the model. The trainer's hooks then do nothing, and only ckconf may warn."""
        self.is_active = False
        try:
            with warnings.catch_warnings(record=True) as caught, isolated(self._device), ExitStack() as stack:
                for function in self._loss_code:
                    stack.enter_context(variables_restored(function))
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", CkconfWarning)
                yield
        except CkconfError as error:
            if type(error) is CkconfError:
                raise NoEstimate(str(error)) from error
            raise
        finally:
            self.is_active = True
        for message in dict.fromkeys(str(each.message) for each in caught if warns):
            self.warn(message)

    @contextmanager
    def _others_named(self) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            if not self.other_bytes:
                raise
            size = format_size(self.other_bytes)
            raise BudgetError(
                f"{error} The reserve includes {size} for the trainer's other models."
            ) from None

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (NoEstimate, SkippedBatch):
            raise
        except (CkconfError, CkconfWarning):
            self.stop()
            if self.handle:
                self.handle.remove()
            raise
