"""`ckconf explain` and `ckconf estimate`."""

import warnings

from ckconf.cli.planning import chosen_policy
from ckconf.cli.session import Session
from ckconf.errors import BudgetError, CkconfWarning
from ckconf.memory import check_estimate, largest_batch
from ckconf.policy import Policy, format_size
from ckconf.report.documents import assignment_document, estimate_document, peaks_document
from ckconf.report.results import Budget


def explain(session: Session) -> None:
    trial = session.trial(chosen_policy(session).policy)
    assert trial.assignment is not None
    session.terminal.assignment(trial.assignment)
    session.terminal.origins(trial.policy)
    if session.settings.report:
        session.write_page([session.estimated(trial)], session.budget(trial.policy))
    session.emit(assignment_document(trial.assignment))


def estimate(session: Session) -> None:
    terminal = session.terminal
    trial = session.trial(session.held_to_budget(session.request.policy))
    assert trial.assignment is not None
    terminal.assignment(trial.assignment)

    trial, baseline, budget = session.estimated(trial), session.baseline, session.budget(trial.policy)
    assert trial.assignment is not None and trial.estimate is not None
    terminal.estimates(trial.estimate, baseline)
    terminal.holders(trial.estimate)
    terminal.notes(trial.estimate.assumptions, "Assumed")
    terminal.notes(trial.estimate.advice, "Advice")

    largest = plain_largest = None
    if budget:
        terminal.budget(budget, trial.estimate.peak_bytes)
        largest, plain_largest = (
            _largest_batch(session, policy, budget) for policy in (trial.policy, Policy())
        )
        terminal.line(
            "Batch",
            f"the largest that fits in {format_size(max(budget.spare(0), 0))} is {largest:,} "
            f"with this policy, and {plain_largest:,} with no policy",
        )
    session.write_page([trial], budget)

    failure = None
    try:
        check_estimate(trial.policy, trial.estimate, baseline)
    except BudgetError as error:
        failure = error
    session.emit(
        {
            "ok": failure is None,
            "error": failure and str(failure),
            **peaks_document(trial.estimate, baseline, budget),
            "largest_batch": largest,
            "baseline_largest_batch": plain_largest,
            "estimate": estimate_document(trial.estimate),
            "baseline": estimate_document(baseline),
            **assignment_document(trial.assignment),
            "warnings": session.warnings,
        }
    )
    if failure:
        raise failure


def _largest_batch(session: Session, policy: Policy, budget: Budget) -> int:
    job = session.job
    try:
        with warnings.catch_warnings(action="ignore", category=CkconfWarning):
            found = largest_batch(
                job.outline,
                job.sample_step(),
                policy,
                budget=budget.bytes,
                reserve=budget.reserve,
                **job.placement,
            )
    except BudgetError:
        return 0
    return found.size
