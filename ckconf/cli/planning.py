"""`ckconf plan`, and `budget=` in place of a policy."""

from dataclasses import dataclass
from functools import partial

from ckconf.cards import CARDS
from ckconf.cli.session import Session
from ckconf.jobs.settings import SettingsError, budget_beside_policy
from ckconf.policy import Policy
from ckconf.policy.schema import STORES
from ckconf.report.documents import assignment_document, estimate_document, peaks_document
from ckconf.report.results import CurvePoint


@dataclass(frozen=True)
class Choice:
    """A policy, and if it was planned for a report, what the planner chose it from."""

    policy: Policy
    curve: tuple[CurvePoint, ...] = ()
    point: CurvePoint | None = None


def plan(session: Session) -> None:
    if session.settings.budget is None:
        raise SettingsError(
            "plan needs a budget: budget=12GiB, budget=h100, or budget=50% of the peak with no policy."
        )
    choice = chosen_policy(session)
    trial = session.estimated(session.trial(choice.policy, "planned"))
    budget = session.budget(choice.policy)
    assert trial.assignment and trial.estimate
    session.terminal.assignment(trial.assignment)
    session.terminal.estimates(trial.estimate, session.baseline)
    session.terminal.limits(trial, budget)
    session.write_page([trial], choice.policy, choice.curve, choice.point)
    session.require_no_warnings()
    if session.settings.format == "text":
        session.terminal.gap()
        session.write(("---\n" if session.request.in_sweep else "") + choice.policy.to_yaml())
    session.emit(
        {
            **peaks_document(trial.estimate, session.baseline, budget, trial.fit),
            **assignment_document(trial.assignment),
            "estimate": estimate_document(trial.estimate),
        }
    )


def chosen_policy(session: Session) -> Choice:
    """The policy that was named, or with `budget=`, one that is planned."""
    request = session.request
    if session.settings.budget is None:
        return Choice(session.held_to_budget(request.policy))
    if not request.policy_is_default:
        raise budget_beside_policy(session.settings.budget, request.policy.source)
    return planned(session)


def planned(session: Session) -> Choice:
    from ckconf.planner import Planner

    job, settings, limits = session.job, session.settings, session.held_to_budget(Policy()).validate
    card = settings.budget if settings.budget in CARDS else None
    options = {
        **{key: getattr(settings, key) for key in STORES},
        "tiling": settings.tiling,
        "compile": settings.compile,
        **job.placement,
        "target": card or job.target,
    }
    if settings.solver:
        options["solver"] = settings.solver
    planner = Planner(
        job.outline, job.sample_step(), progress=partial(session.terminal.line, "Planning"), **options
    )
    outcome = planner.plan(card or limits.budget or 0, limits.reserve)
    if settings.report is None or outcome.extra_time is None:
        return Choice(outcome.policy)
    point = CurvePoint(peak_bytes=outcome.estimate.peak_bytes, extra_time=outcome.extra_time)
    others = (CurvePoint(peak_bytes=peak, extra_time=time) for peak, time in planner.curve())
    return Choice(outcome.policy, tuple({point, *others}), point)
