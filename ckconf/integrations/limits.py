"""A policy's limits, as they bear on a step that really ran."""

from dataclasses import replace

from ckconf.errors import BudgetError
from ckconf.memory import Estimate, Measurement
from ckconf.policy import Policy, format_size


def has_memory_limit(policy: Policy) -> bool:
    return policy.validate.budget is not None


def with_less_room(policy: Policy, nbytes: int) -> Policy:
    return replace(policy, validate=replace(policy.validate, reserve=policy.validate.reserve + nbytes))


def check_real_step(policy: Policy, measurement: Measurement, estimate: Estimate | None) -> None:
    """Raises `BudgetError` if the measured peak is over the budget."""
    limits = policy.validate
    if limits.budget is None or (excess := measurement.peak_bytes + limits.reserve - limits.budget) <= 0:
        return
    reserve = f" plus the reserve of {format_size(limits.reserve)}" if limits.reserve else ""
    unseen = (
        f" The estimate was {format_size(estimate.peak_bytes)}, so the step holds memory that it cannot see, "
        "such as a loss outside the model, a second forward or gradients that are kept."
        if estimate
        else ""
    )
    raise BudgetError(
        f"{policy.origin(None, 'budget')}: validate.budget: the measured peak of "
        f"{format_size(measurement.peak_bytes)}{reserve} is {format_size(excess)} over the budget of "
        f"{format_size(limits.budget)}.{unseen}"
    )
