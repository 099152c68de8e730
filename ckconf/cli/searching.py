"""The largest batch that fits, with a policy and with none."""

import warnings
from typing import Any

from ckconf.cli.session import Session
from ckconf.errors import BudgetError, CkconfWarning
from ckconf.memory import largest_batch
from ckconf.policy import Policy, Validate, format_size
from ckconf.report.json_text import Document
from ckconf.report.results import Trial, room_to_fit


def largest_sizes(session: Session, trial: Trial) -> Document:
    """Prints them too. They are null unless the policy or `budget=` states a limit, and 0 if none fits."""
    found: Document = dict.fromkeys(("largest_batch", "baseline_largest_batch"))
    if (options := _search_options(session, trial.policy.validate)) is None:
        return found
    with warnings.catch_warnings(action="ignore", category=CkconfWarning):
        sizes = [_largest_batch(session, policy, options) for policy in (trial.policy, Policy())]
    budget = session.budget(trial.policy)
    place = format_size(max(budget.spare(0), 0)) if budget else trial.fit and trial.fit.place
    session.terminal.line(
        "Batch",
        f"the largest that fits in {place} is {sizes[0]:,} with this policy, and {sizes[1]:,} with no policy",
    )
    return dict(zip(found, sizes, strict=True))


def _search_options(session: Session, limits: Validate) -> dict[str, Any] | None:
    options, room = session.job.placement | {"reserve": limits.reserve}, room_to_fit(limits)
    if room is None:
        return None if limits.budget is None else options | {"budget": limits.budget}
    budget = room.capacity if limits.budget is None else limits.budget
    return options | {"budget": budget, "capacity": room.capacity, "target": room.card or options["target"]}


def _largest_batch(session: Session, policy: Policy, options: dict[str, Any]) -> int:
    try:
        return largest_batch(session.job.outline, session.job.sample_step(), policy, **options).size
    except BudgetError:
        return 0
