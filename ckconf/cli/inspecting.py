"""`ckconf explain` and `ckconf estimate`."""

from ckconf.cli.planning import chosen_policy
from ckconf.cli.searching import with_largest
from ckconf.cli.session import Session
from ckconf.errors import BudgetError, CkconfWarning
from ckconf.report.documents import assignment_document, estimate_document, largest_document, peaks_document


def explain(session: Session) -> None:
    trial = session.trial(chosen_policy(session).policy)
    assert trial.assignment is not None
    session.terminal.assignment(trial.assignment)
    session.terminal.origins(trial.policy)
    if session.settings.report:
        session.write_page([session.estimated(trial)], trial.policy)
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

    terminal.limits(trial, budget)
    trial = with_largest(session, trial)
    if trial.largest and trial.baseline_largest:
        terminal.largest(trial.largest, trial.baseline_largest)
    assert trial.assignment is not None and trial.estimate is not None
    session.write_page([trial], trial.policy)

    failure = None
    try:
        session.check(trial)
    except (BudgetError, CkconfWarning) as error:
        failure = error
    session.emit(
        {
            "ok": failure is None,
            "error": failure and str(failure),
            **peaks_document(trial.estimate, baseline, budget, trial.fit),
            **largest_document(trial),
            "estimate": estimate_document(trial.estimate),
            "baseline": estimate_document(baseline),
            **assignment_document(trial.assignment),
            "warnings": session.warnings,
        }
    )
    if failure:
        raise failure
