"""Estimates a running training's batches, holds them to the limits, and plans for them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.memory import Limits, Step, check_measurement, estimate, measure
from ckconf.memory.state import Holdings
from ckconf.memory.step import as_trial
from ckconf.memory.validation import adviser, check_saving
from ckconf.policy import Policy, format_size
from ckconf.report.messages import when_slow
from ckconf.runtime.ranks import has_other_ranks
from ckconf.supervision.batches import CallLoss, Extents, SkippedBatch
from ckconf.supervision.installation import Installation
from ckconf.supervision.isolation import isolated
from ckconf.supervision.planning import Planning
from ckconf.supervision.record import Forecast
from ckconf.transform.own_checkpointing import all_own_checkpointing

_WORTH_A_WORD = 1.05
_MOST_PLANS = 3  # for memory that real steps have shown
_ONE_PLAN = (
    "The ranks communicate in forward, so they all keep the plan for their first batches. Put the largest "
    "batch first, leave room for it with reserve=, or choose a policy with ckpt=."
)


class NoEstimate(CkconfError):
    """The step cannot be traced."""


class _Reached(CkconfError):
    """Carries a probe's finding out of the trace, which runs on copies."""


class Forecaster:
    def __init__(self, installation: Installation, planning: Planning | None) -> None:
        self._installation, self._planning = installation, planning
        self._training, self._record = installation.training, installation.record
        self._plans_for_unseen = 0
        self.has_stepped = False

    def validate(self, step: Step, extents: Extents, beside: int, *, is_first: bool) -> Forecast:
        """Raises `BudgetError` unless the step is within the limits, if need be under a new plan."""
        if self._planning and not self._planning.count:
            if step.gradients:
                self._plan(step, beside + extents.idle_bytes)
            elif limits := self._planning.limits:
                self._record.policy = replace(self._record.policy, validate=limits)
        try:
            return self._hold_to_limits(step, extents, beside, is_first)
        except BudgetError as error:
            if self._planning and self._shares_its_plan:
                raise BudgetError(f"{error} {_ONE_PLAN}") from None
            if not self._may_plan_again or not (step.gradients or self._has_plan_for(step)):
                raise
        if not step.gradients:
            return self._hold_to_limits(step, extents, beside, is_first=False)
        self._plan(step, beside + extents.idle_bytes)
        return self._hold_to_limits(step, extents, beside, is_first=True)

    def check_saving(self) -> None:
        """Of the first step. A policy that replaces the script's own checkpointing may be there for speed."""
        first, policy = self._record.first, self._record.policy
        if first is None or first.baseline is None or self._planning:
            return
        if policy.validate.min_saving is not None or not self._installation.replaced:
            with self._tracing():
                check_saving(policy, first.estimate, first.baseline, against="without ckconf")
        elif first.estimate.peak_bytes > _WORTH_A_WORD * first.baseline.peak_bytes:
            before, after = (format_size(each.peak_bytes) for each in (first.baseline, first.estimate))
            self._record.inform(f"the policy raises the estimated peak from {before} to {after}.")

    def check_by_trial(self, step: Step, forecast: Forecast) -> None:
        """Holds the estimate to `validate.tolerance`, by real steps that leave no trace."""
        with self._tracing(warns=False):
            measured = measure(self._training.root, step)
        check_measurement(self._record.policy, forecast.estimate.peak_bytes, measured.peak_bytes)

    def plans_for_unseen_bytes(self, step: Step, peak_bytes: int) -> bool:
        """After a real step that was over the budget. False if there is nothing more to try."""
        planning, known = self._planning, self._record.highest
        if not (planning and known and self._may_plan_again) or self._plans_for_unseen == _MOST_PLANS:
            return False
        self._plans_for_unseen += 1
        extents = Extents.of(step, known.extents.idle_bytes, self._training.setup(step))
        # The batch may have been taken for a smaller one, and then an estimate of it does see the bytes.
        estimated = known.estimate.peak_bytes
        with suppress(NoEstimate, SkippedBatch), self._tracing(warns=False):
            own = self._forecast(self._training.completed(step), extents, None, with_baseline=False)
            estimated = max(estimated, own.estimate.peak_bytes)
        unseen = peak_bytes - estimated - known.beside - extents.idle_bytes
        planning.unseen_bytes = max(unseen, planning.unseen_bytes + peak_bytes // 100)
        self._plan(step, known.beside + extents.idle_bytes)
        self._hold_to_limits(step, extents, known.beside, is_first=True)
        return True

    def of_measured(self, step: Step) -> Forecast | None:
        """The batch that was measured need not be one that was validated."""
        extents, needs_baseline = Extents.of(step), self._record.is_published or self._training.is_own
        for known in reversed(self._record.forecasts):
            if known.extents == extents and (known.baseline or not needs_baseline):
                return known
        with suppress(NoEstimate, SkippedBatch), self._tracing(warns=False):
            return self._forecast(self._training.completed(step), extents, None, needs_baseline)
        return None

    def reached_by_gradients(self, step: Step, frozen: Sequence[nn.Module]) -> list[nn.Module]:
        """Those of the `frozen` models whose results in the step need gradients."""
        loss = partial(_probe, frozen, step.loss)
        try:
            with suppress(NoEstimate, SkippedBatch), self._tracing(warns=False):
                estimate(self._training.root, replace(step, loss=loss, others=self._training.traced_others))
        except _Reached as reached:
            return [frozen[place] for place in sorted(reached.args[0])]
        return []

    @property
    def _may_plan_again(self) -> bool:
        return self._planning is not None and not self._shares_its_plan

    @property
    def _shares_its_plan(self) -> bool:
        """Ranks that communicate in forward must recompute alike, or their collectives would not pair up."""
        estimates = (each.estimate for each in self._record.forecasts)
        return any(
            "fsdp" in (each.parallel or "") or (each.communicates and has_other_ranks()) for each in estimates
        )

    def _plan(self, step: Step, beside: int) -> None:
        assert self._planning is not None
        record, training = self._record, self._training
        again = " again, for a step that needs more" if self._planning.count else ""
        step, progress = training.completed(step), when_slow(record.informer())
        with self._tracing():
            policy = self._planning.policy_for(training, step, beside, progress)
        self._adopt(policy)
        record.inform(f"planned{again}: {policy.description}")

    def _has_plan_for(self, step: Step) -> bool:
        """For a step with gradients off: adds the fewest tiles with which it fits, if any do."""
        assert self._planning is not None
        record, training = self._record, self._training
        limits, step = record.limits(record.forecasts[-1]), training.completed(step)
        placement = training.placement.on(limits.card) if limits.card else training.placement
        for tiles in self._planning.tiles_for_evaluation(training):
            policy = self._planning.with_tiles(training, record.policy, tiles)
            with suppress(NoEstimate, BudgetError), self._tracing(warns=False):
                limits.check_estimate(estimate(training.root, step, policy, **placement.keywords), None)
                break
        else:
            return False
        self._planning.tiles, compared = tiles, record.compared
        self._adopt(policy)
        record.compared = compared  # there may be no later step to take its place
        record.inform(
            f"planned again, with the tiles that evaluation needs: {', '.join(r.name for r in tiles)}."
        )
        return True

    def _adopt(self, policy: Policy) -> None:
        self._record.policy, self._record.forecasts, self._record.compared = policy, [], None
        self._installation.apply(self._training.models)
        self._installation.is_untried = True

    def _hold_to_limits(self, step: Step, extents: Extents, beside: int, is_first: bool) -> Forecast:
        record, training = self._record, self._training
        step, progress = training.completed(step), when_slow(record.informer())
        may_grow = training.has_several and not self.has_stepped
        advise = adviser(training.root, step, record.policy, training.placement, progress, may_grow=may_grow)
        with self._tracing(warns=is_first):
            forecast = self._forecast(step, extents, Limits(record.policy).card, is_first)
            forecast.beside = beside
            record.forecasts.append(forecast)
            record.check_forecast(forecast, advise if step.gradients and not self._planning else None)
            if is_first:
                record.check_evaluation()
        for note in forecast.estimate.advice if is_first and record.is_strict else ():
            if note.is_shortfall and not training.has_several:
                record.warn(f"{record.policy.source}: {note}")
        return forecast

    def _forecast(self, step: Step, extents: Extents, card: str | None, with_baseline: bool) -> Forecast:
        training, root, placement = self._training, self._training.root, self._training.placement
        policy = self._record.policy if training.is_own else None  # the others have it on
        on_card = found = estimate(root, step, policy, **placement.keywords)
        if card and card != found.target:
            on_card = estimate(root, step, policy, **placement.on(card).keywords)
        baseline = None
        if with_baseline:
            as_written = replace(step, loss=partial(_switched_on, self._installation.replaced, step.loss))
            with all_own_checkpointing(root).off() if training.is_own else nullcontext():
                baseline = estimate(
                    root, step if training.is_own else as_written, Policy(), **placement.keywords
                )
        return Forecast(
            extents=extents,
            estimate=found,
            on_card=on_card,
            baseline=baseline,
            gradients=step.gradients,
            is_early=not self.has_stepped,
            is_partial=isinstance(step.loss, CallLoss),
            remedy=getattr(step.loss, "remedy", ""),
        )

    @contextmanager
    def _tracing(self, *, warns: bool = True) -> Iterator[None]:
        """For code that calls the models. The trainer's hooks then do nothing, and only ckconf may warn."""
        try:
            with warnings.catch_warnings(record=True) as caught, as_trial(), isolated(self._training.device):
                warnings.simplefilter("ignore")
                warnings.simplefilter("always", CkconfWarning)
                yield
        except CkconfError as error:
            if type(error) is CkconfError:
                raise NoEstimate(str(error)) from error
            raise
        for message in dict.fromkeys(str(each.message) for each in caught if warns):
            self._record.warn(message)


def _switched_on(switches: Sequence[tuple[nn.Module, str]], loss: Callable[..., Any], *arguments: Any) -> Any:
    """The loss with the models' own checkpointing as the script has it. Only the trace's copies change."""
    for module, switch in switches:
        setattr(module, switch, True)
    return loss(*arguments)


def _probe(frozen: Sequence[nn.Module], loss: Callable[..., Any], *arguments: Any) -> None:
    places: set[int] = set()

    def note(place: int, module: nn.Module, args: Any, output: Any) -> None:
        if any(tensor.requires_grad for tensor in Holdings(output).tensors):
            places.add(place)

    for place, model in enumerate(frozen):
        for module in (model, *model.children()):  # a loss may call a model's parts
            module.register_forward_hook(partial(note, place))
    loss(*arguments)
    raise _Reached(places)
