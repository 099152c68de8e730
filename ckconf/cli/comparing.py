"""`ckconf compare`."""

import contextlib
import time
import warnings
from dataclasses import replace

import torch

from ckconf.cli.planning import Choice, planned
from ckconf.cli.session import Session, short_name
from ckconf.errors import BudgetError, CkconfError, CkconfWarning, PolicyError
from ckconf.jobs.settings import SettingsError
from ckconf.memory import Step, build_optimizer, measure, preserved, run_step
from ckconf.policy import Policy, SearchPath, load_policy
from ckconf.report.documents import trial_document
from ckconf.report.results import Trial
from ckconf.transform import applied

_TIMED_STEPS = 5  # the first two are slowed by the regions' checks, and only the best counts


def compare(session: Session) -> None:
    settings = session.settings
    with contextlib.chdir(session.request.launched_from):
        policies = _policies(session)
    step = _real_step(session) if settings.measure else None
    baseline = session.baseline

    trials = [_tried(session, name, policy, step) for name, policy in policies.items()]
    choice = Choice(Policy())
    if settings.budget is not None:
        try:
            choice = planned(session)
            trials.append(_tried(session, "planned", choice.policy, step))
        except BudgetError as error:
            session.terminal.notes([str(error)], "No plan")

    budget = session.budget(session.request.policy)
    session.terminal.comparison(trials, baseline, budget)
    session.terminal.notes(baseline.assumptions, "Assumed")
    session.write_page(trials, budget, choice.curve, choice.point)
    session.emit(
        {
            "baseline_peak_bytes": baseline.peak_bytes,
            "policies": [trial_document(trial, baseline, budget) for trial in trials],
        }
    )
    # A policy that was only lying on the search path need not suit this model.
    if settings.policies and (failed := [trial.name for trial in trials if trial.problem]):
        raise PolicyError(f"{', '.join(failed)} could not be compared on this model.")


def _policies(session: Session) -> dict[str, Policy]:
    request = session.request
    chosen = [] if request.policy_is_default else [request.policy]
    if session.settings.policies:
        listed = [load_policy(name, search_dirs=request.search_dirs) for name in session.settings.policies]
    else:
        listed = _every_policy(request.search_dirs)
    policies: dict[str, Policy] = {}
    for policy in (*listed, *chosen):
        names = short_name(policy), policy.source, f"{short_name(policy)}, changed"
        if policy in listed or policy is not request.policy:
            names = names[:2]
        name = next((name for name in names if policies.get(name, policy) == policy), policy.source)
        policies[name] = policy
    return policies


def _every_policy(search_dirs: tuple[str, ...]) -> list[Policy]:
    """One of each set of rules that has a name, with the baseline first."""
    files = sorted(SearchPath(search_dirs).files(), key=lambda file: file.path.stem != "none")
    distinct: dict[object, Policy] = {}
    for file in files:
        try:
            policy = load_policy(file.label, search_dirs=search_dirs)
        except PolicyError as error:
            warnings.warn(f"left out: {error}", CkconfWarning, stacklevel=1)
        else:
            distinct.setdefault(policy.rules, policy)
    return list(distinct.values())


def _tried(session: Session, name: str, policy: Policy, step: Step | None) -> Trial:
    trial = Trial(name=name, policy=policy)
    try:
        trial = session.estimated(session.trial(policy, name))
        return _measured(session, trial, step) if step else trial
    except CkconfError as error:
        return replace(trial, problem=str(error))


def _real_step(session: Session) -> Step:
    job = session.job
    if job.parallel:
        raise SettingsError("measure=true runs in one process. To measure ranks, train with torchrun.")
    job.require_runnable()
    job.model.to(job.device)
    return job.step(job.placed(next(job.batches()), job.device))


def _measured(session: Session, trial: Trial, step: Step) -> Trial:
    model, device = session.job.model, session.job.device
    seconds = []
    with (
        warnings.catch_warnings(action="ignore", category=CkconfWarning),
        applied(model, trial.policy, offload_dir=session.settings.train.offload_dir),
    ):
        peak_bytes = measure(model, step).peak_bytes
        with preserved(model, step.batch):
            optimizer = build_optimizer(model, step)
            for _ in range(_TIMED_STEPS):
                started = time.perf_counter()
                run_step(model, step, optimizer)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                seconds.append(time.perf_counter() - started)
    return replace(trial, measured_peak_bytes=peak_bytes, step_seconds=min(seconds))
