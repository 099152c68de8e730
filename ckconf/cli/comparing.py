"""`ckconf compare`."""

import contextlib
import math
import timeit
import warnings
from dataclasses import replace

import torch

from ckconf.cli.planning import Choice, planned
from ckconf.cli.session import Session, short_name
from ckconf.errors import BudgetError, CkconfError, CkconfWarning, PolicyError
from ckconf.jobs.job import Job
from ckconf.jobs.settings import SettingsError
from ckconf.memory import Step, build_optimizer, measure, preserved, run_step
from ckconf.policy import Policy, SearchPath, load_policy
from ckconf.report.documents import trial_document
from ckconf.report.results import Candidate
from ckconf.transform import applied

# Policies take turns, so that a busy spell doesn't fall on one alone. In each turn the regions' checks
# slow the first two steps, and only the best step counts.
_TIMED_TURNS, _STEPS_A_TURN = 2, 4


def compare(session: Session) -> None:
    settings = session.settings
    with contextlib.chdir(session.request.launched_from):
        policies = _policies(session)
    step = _real_step(session) if settings.measure else None
    baseline = session.baseline

    choice = Choice(Policy())
    if settings.budget is not None:
        try:
            choice = planned(session)
            policies["planned"] = choice.policy
        except BudgetError as error:
            warnings.warn(f"no plan to compare: {error}", CkconfWarning, stacklevel=1)
    trials = [_estimated(session, name, policy) for name, policy in policies.items()]
    if not settings.policies:
        trials.sort(key=lambda trial: -trial.estimate.peak_bytes if trial.estimate else 0)
    if step:
        for _ in range(_TIMED_TURNS):
            trials = [trial if trial.problem else _measured(session, trial, step) for trial in trials]

    budget = session.budget(session.request.policy)
    session.terminal.comparison(trials, baseline, budget)
    session.terminal.notes(baseline.assumptions, "Assumed")
    session.write_page(trials, session.request.policy, choice.curve, choice.point)
    session.emit(
        {
            "baseline_peak_bytes": baseline.peak_bytes,
            "policies": [trial_document(trial, baseline, budget) for trial in trials],
        }
    )
    # A policy that was only lying on the search path need not suit this model.
    if settings.policies and (
        failed := [trial.name for trial in trials if trial.problem and not trial.estimate]
    ):
        raise PolicyError(f"{', '.join(failed)} could not be compared on this model.")


def _policies(session: Session) -> dict[str, Policy]:
    """Each policy under the shortest name that no other has."""
    request = session.request
    named = [load_policy(name, search_dirs=request.search_dirs) for name in session.settings.policies]
    listed = named or _every_policy(request.search_dirs)
    if not request.policy_is_default and all(policy.rules != request.policy.rules for policy in listed):
        listed.append(request.policy)
    policies: dict[str, Policy] = {}
    for policy in listed:
        names = short_name(policy), policy.source, f"{policy.source}, with overrides"
        policies[next(name for name in names if policies.get(name, policy) == policy)] = policy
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


def _estimated(session: Session, name: str, policy: Policy) -> Candidate:
    try:
        return session.estimated(session.trial(policy, name), session.request.policy)
    except CkconfError as error:
        return Candidate(name=name, policy=policy, problem=str(error))


def _real_step(session: Session) -> Step:
    job = session.job
    if job.parallel:
        raise SettingsError("measure=true runs in one process. To measure ranks, train with torchrun.")
    job.require_runnable()
    with session.loading():
        job.model.to(job.device)
    return job.step(job.placed(next(job.batches()), job.device))


def _measured(session: Session, trial: Candidate, step: Step) -> Candidate:
    model = session.job.model
    try:
        with (
            warnings.catch_warnings(action="ignore", category=CkconfWarning),
            applied(model, trial.policy, offload_dir=session.settings.train.offload_dir),
        ):
            peak_bytes = trial.measured_peak_bytes or measure(model, step).peak_bytes
            seconds = min(_best_seconds(session.job, step), trial.step_seconds or math.inf)
    except (CkconfError, torch.OutOfMemoryError) as error:
        return replace(trial, problem=str(error))
    return replace(trial, measured_peak_bytes=peak_bytes, step_seconds=seconds)


def _best_seconds(job: Job, step: Step) -> float:
    with preserved(job.model, step.batch):
        optimizer = build_optimizer(job.model, step)
        # Reading the loss waits for a GPU to finish.
        return min(
            timeit.repeat(lambda: run_step(job.model, step, optimizer).item(), number=1, repeat=_STEPS_A_TURN)
        )
