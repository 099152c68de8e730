"""`ckconf plan`, and `budget=` in place of a policy."""

from dataclasses import dataclass

from ckconf.cli.session import Session
from ckconf.jobs.settings import SettingsError
from ckconf.policy import Policy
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
        raise SettingsError("plan needs a budget: budget=12GiB, or budget=50% of the peak with no policy.")
    choice = chosen_policy(session)
    trial = session.estimated(session.trial(choice.policy, "planned"))
    budget = session.budget(choice.policy)
    assert trial.assignment and trial.estimate and budget
    session.terminal.assignment(trial.assignment)
    session.terminal.estimates(trial.estimate, session.baseline)
    session.terminal.budget(budget, trial.estimate.peak_bytes)
    session.write_page([trial], budget, choice.curve, choice.point)
    if session.settings.format == "text":
        session.terminal.gap()
        session.write(("---\n" if session.request.in_sweep else "") + choice.policy.to_yaml())
    session.emit(
        {
            **peaks_document(trial.estimate, session.baseline, budget),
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
        raise SettingsError(
            f"budget= plans a policy, and ckpt chooses one. Drop either; to hold {request.policy.source} "
            f"to a budget, write ckpt.validate.budget={session.settings.budget}."
        )
    return planned(session)


def planned(session: Session) -> Choice:
    from ckconf.planner import Planner

    job, settings, budget = session.job, session.settings, session.budget(Policy())
    assert budget is not None
    options = {"offload": settings.offload, **job.placement}
    if settings.solver:
        options["solver"] = settings.solver
    planner = Planner(job.outline, job.sample_step(), **options)
    outcome = planner.plan(budget.bytes, budget.reserve)
    if settings.report is None or outcome.extra_time is None:
        return Choice(outcome.policy)
    point = CurvePoint(peak_bytes=outcome.estimate.peak_bytes, extra_time=outcome.extra_time)
    others = (CurvePoint(peak_bytes=peak, extra_time=time) for peak, time in planner.curve())
    return Choice(outcome.policy, tuple({point, *others}), point)
