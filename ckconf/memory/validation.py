"""Holds a policy to its `validate` keys."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.memory.advice import advise
from ckconf.memory.changes import Rebuild
from ckconf.memory.estimation import Progress, estimate
from ckconf.memory.limits import Adviser, Limits, about_peak
from ckconf.memory.placement import Placement
from ckconf.memory.results import Estimate
from ckconf.memory.room import Room
from ckconf.memory.step import Step
from ckconf.memory.tracing.parallel import Parallel
from ckconf.policy import Policy, format_size, load_policy
from ckconf.transform.own_checkpointing import all_own_checkpointing

_USUAL_TOLERANCE = 0.05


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
    placement = Placement(
        target=target, world_size=world_size, parallel=parallel, capacity=capacity, allocator=allocator
    )
    with_policy = estimate(model, step, policy, **placement.keywords)
    with all_own_checkpointing(model).off():
        baseline = estimate(model, step, Policy(), **placement.keywords)
    return check_estimate(
        policy,
        with_policy,
        baseline,
        on_card=lambda card: estimate(model, step, policy, **placement.on(card).keywords),
        advise=adviser(model, step, policy, placement),
    )


def check_estimate(
    policy: Policy,
    estimate: Estimate,
    baseline: Estimate,
    *,
    on_card: Callable[[str], Estimate] | None = None,
    advise: Adviser | None = None,
) -> Validation:
    """Raises `BudgetError` as `Limits.check_estimate` and `check_saving` do."""
    Limits(policy).check_estimate(estimate, on_card, advise)
    return check_saving(policy, estimate, baseline)


def check_saving(
    policy: Policy, estimate: Estimate, baseline: Estimate, against: str = "with no policy"
) -> Validation:
    """Raises `BudgetError` if `min_saving` is not met. Without that key, saving nothing warns."""
    limits, result = policy.validate, Validation(estimate=estimate, baseline=baseline)
    peak, why = format_size(estimate.peak_bytes), about_peak(estimate)
    change = f"the estimated peak is {peak}, against {format_size(baseline.peak_bytes)} {against}"
    if limits.min_saving is not None and result.saving < limits.min_saving:
        raise BudgetError(
            f"{policy.origin(None, 'min_saving')}: validate.min_saving: the policy saves "
            f"{result.saving:.1%}, less than {100 * limits.min_saving:g}%: {change}. {why}"
        )
    aims_to_save = any(replace(rule, compile=False).makes_regions for rule in policy.rules)
    if limits.min_saving is None and aims_to_save and result.saving <= 0:
        warnings.warn(f"{policy.source} saves no memory: {change}. {why}", CkconfWarning, stacklevel=2)
    return result


def adviser(
    model: nn.Module,
    step: Step,
    policy: Policy,
    placement: Placement,
    progress: Progress | None = None,
    rebuild: Rebuild | None = None,
    *,
    may_grow: bool = False,
) -> Adviser:
    """Has `advise` find the change, and says nothing where that cannot be estimated.

    No change is said to fit a step that `may_grow`, by calls that a loop has yet to make.
    """

    def advice(room: Room, known: Estimate) -> str:
        keywords = placement.keywords | room.keywords
        same = known if keywords["capacity"] == placement.capacity else None
        with suppress(CkconfError), warnings.catch_warnings(action="ignore", category=CkconfWarning):
            found = advise(model, step, policy, known=same, progress=progress, rebuild=rebuild, **keywords)
            if not (may_grow and found.fits):
                return str(found)
            return (
                f"The step's calls so far need {found.change}, and other models' may need more. "
                "`ckconf run budget=SIZE` plans for the whole step."
            )
        return ""

    return advice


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
    if error > 0 or not any(rule.compile for rule in policy.rules):  # fused ops may take less than is counted
        warnings.warn(f"{policy.source}: {gap}.", CkconfWarning, stacklevel=2)
