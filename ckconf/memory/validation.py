"""Holds a policy to its `validate` keys."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ckconf.cards import CONTEXT_BYTES
from ckconf.errors import BudgetError, CkconfWarning
from ckconf.memory.estimation import estimate
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room
from ckconf.memory.step import Step
from ckconf.memory.tracing.parallel import Parallel
from ckconf.policy import Policy, format_size, load_policy
from ckconf.transform.own_checkpointing import all_own_checkpointing

_USUAL_TOLERANCE = 0.05
_SMALLEST_CARD = 2**30


@dataclass(frozen=True, kw_only=True)
class Validation:
    estimate: Estimate
    baseline: Estimate  # with nothing recomputed, by a policy or by the model itself

    @property
    def saving(self) -> float:
        """The share of the baseline's peak that the policy takes off."""
        return 1 - self.estimate.peak_bytes / self.baseline.peak_bytes

    def __str__(self) -> str:
        return (
            f"estimated peak {format_size(self.estimate.peak_bytes)}, "
            f"against {format_size(self.baseline.peak_bytes)} with no policy ({-self.saving:+.1%})"
        )


def validate(
    model: nn.Module,
    step: Step,
    policy: Any,
    *,
    target: str | None = None,
    world_size: int = 1,
    parallel: Parallel = None,
    capacity: int | str | None = None,
    allocator: str | None = None,
) -> Validation:
    """Estimates the step with and without the policy, and raises `BudgetError` as `check_estimate` does."""
    policy = load_policy(policy)
    run = partial(estimate, model, step, world_size=world_size, parallel=parallel, allocator=allocator)
    with_policy = run(policy, target=target, capacity=capacity)
    with all_own_checkpointing(model).off():
        baseline = run(Policy(), target=target, capacity=capacity)
    return check_estimate(policy, with_policy, baseline, on_card=lambda card: run(policy, target=card))


def check_estimate(
    policy: Policy,
    estimate: Estimate,
    baseline: Estimate,
    *,
    on_card: Callable[[str], Estimate] | None = None,
) -> Validation:
    """Raises `BudgetError` if `budget`, `fits` or `min_saving` is not met. Without the last, no saving warns.

    `on_card` estimates the policy for the card that `fits` names, when that is not the estimate's target.
    """
    limits, result = policy.validate, Validation(estimate=estimate, baseline=baseline)
    peak = format_size(estimate.peak_bytes)
    why = _about_the_peak(estimate)
    if limits.budget is not None and (excess := estimate.peak_bytes + limits.reserve - limits.budget) > 0:
        reserve = f" plus the reserve of {format_size(limits.reserve)}" if limits.reserve else ""
        raise BudgetError(
            f"{policy.origin(None, 'budget')}: validate.budget: the estimated peak of {peak}{reserve} is "
            f"{format_size(excess)} over the budget of {format_size(limits.budget)}. {why}"
        )
    if limits.fits is not None:
        _check_fits(policy, limits.fits, estimate, on_card)
    elif limits.budget is not None:
        _warn_of_fragmentation(policy, limits.budget, estimate)
    change = f"the estimated peak is {peak}, against {format_size(baseline.peak_bytes)} with no policy"
    if limits.min_saving is not None and result.saving < limits.min_saving:
        raise BudgetError(
            f"{policy.origin(None, 'min_saving')}: validate.min_saving: the policy saves "
            f"{result.saving:.1%}, less than {100 * limits.min_saving:g}%: {change}. {why}"
        )
    has_regions = any(rule.mode != "none" or rule.offload != "none" for rule in policy.rules)
    if limits.min_saving is None and has_regions and result.saving <= 0:
        warnings.warn(f"{policy.source} saves no memory: {change}. {why}", CkconfWarning, stacklevel=2)
    return result


def _about_the_peak(estimate: Estimate) -> str:
    return " ".join(
        [f"The peak is in {estimate.peak_phase}, held by {estimate.holders()}.", *estimate.advice]
    )


def _check_fits(
    policy: Policy, fits: str | int, estimate: Estimate, on_card: Callable[[str], Estimate] | None
) -> None:
    key, reserve = f"{policy.origin(None, 'fits')}: validate.fits", policy.validate.reserve
    room = Room.of(fits, reserve) if isinstance(fits, str) else Room(capacity=fits, reserve=reserve)
    if room.card is not None and room.card != estimate.target:
        if on_card is None:
            unchecked = f"{key}: unchecked, since the estimate is for {estimate.target} and not {room.card}."
            warnings.warn(unchecked, CkconfWarning, stacklevel=3)
            return
        estimate = on_card(room.card)
    if not room.holds(estimate):
        raise BudgetError(
            f"{key}: the step does not fit {room}. {room.refusal(estimate)} {_about_the_peak(estimate)}"
        )


def _warn_of_fragmentation(policy: Policy, budget: int, estimate: Estimate) -> None:
    """People write their card's size as the budget, and leave the reserve for the context."""
    capacity = budget - min(policy.validate.reserve, CONTEXT_BYTES)
    if budget >= _SMALLEST_CARD and not estimate.fits_in(capacity):
        warnings.warn(
            f"{policy.origin(None, 'budget')}: validate.budget: the step is within the budget, but would "
            f"run out of memory on a card of {format_size(budget)}. {estimate.shortfall(capacity)} "
            "To have that refused, write validate.fits.",
            CkconfWarning,
            stacklevel=3,
        )


def check_measurement(policy: Policy, estimated_bytes: int, measured_bytes: int) -> None:
    """Raises `BudgetError` if the two are further apart than `tolerance`. With none, over 5% warns."""
    tolerance = policy.validate.tolerance
    error = measured_bytes / estimated_bytes - 1
    if abs(error) <= (_USUAL_TOLERANCE if tolerance is None else tolerance):
        return
    gap = (
        f"the measured peak of {format_size(measured_bytes)} is {abs(error):.1%} "
        f"{'above' if error > 0 else 'below'} the estimate of {format_size(estimated_bytes)}"
    )
    if tolerance is not None:
        raise BudgetError(
            f"{policy.origin(None, 'tolerance')}: validate.tolerance: {gap}, more than {100 * tolerance:g}%."
        )
    warnings.warn(f"{policy.source}: {gap}.", CkconfWarning, stacklevel=2)
