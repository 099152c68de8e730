"""A policy's limits, as they bear on a step that really ran."""

from dataclasses import replace

from ckconf.errors import BudgetError
from ckconf.memory import Estimate, Measurement
from ckconf.memory.room import Room
from ckconf.policy import Policy, format_size
from ckconf.report.results import room_to_fit


def has_memory_limit(policy: Policy) -> bool:
    return policy.validate.budget is not None or policy.validate.fits is not None


def with_less_room(policy: Policy, nbytes: int) -> Policy:
    return replace(policy, validate=replace(policy.validate, reserve=policy.validate.reserve + nbytes))


def check_real_step(
    policy: Policy, measurement: Measurement, estimate: Estimate | None, on_card: Estimate | None
) -> None:
    """Raises `BudgetError` if the measured peak is over the budget or the capacity.

    `on_card` is the estimate for the card that `fits` names. The step would differ there as the estimates do.
    """
    limits, peak = policy.validate, measurement.peak_bytes
    bounds = [] if limits.budget is None else [("budget", peak, Room(budget=limits.budget))]
    if room := room_to_fit(replace(limits, reserve=0)):
        difference = on_card.peak_bytes - estimate.peak_bytes if on_card and estimate else 0
        bounds.append(("fits", peak + difference, room))
    for key, needed, room in bounds:
        if (excess := needed + limits.reserve - room.nbytes) <= 0:
            continue
        there = f" ({format_size(needed)} on that card)" if needed != peak else ""
        reserve = f" plus the reserve of {format_size(limits.reserve)}" if limits.reserve else ""
        unseen = (
            f" The estimate was {format_size(estimate.peak_bytes)}, so the step holds memory that it cannot "
            "see, such as a loss outside the model, a second forward or gradients that are kept."
            if estimate
            else ""
        )
        raise BudgetError(
            f"{policy.origin(None, key)}: validate.{key}: the measured peak of {format_size(peak)}{there}"
            f"{reserve} is {format_size(excess)} over {room}.{unseen}"
        )
