"""The largest batch and the longest sequence that fit, with a policy and with none."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from ckconf.cli.session import Session
from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.jobs.gpt import GPTWorkload
from ckconf.jobs.job import Job
from ckconf.jobs.text import TextData
from ckconf.memory import Estimate, Limits, LongestSequence, largest_batch, longest_sequence
from ckconf.memory.room import Room
from ckconf.memory.search import largest_fitting
from ckconf.policy import Policy
from ckconf.report.results import Candidate, Largest

T = TypeVar("T")


def with_largest(session: Session, trial: Candidate) -> Candidate:
    """If the policy or `budget=` states a limit."""
    assert trial.estimate is not None
    if (options := _search_options(session, Limits(trial.policy))) is None:
        return trial
    with warnings.catch_warnings(action="ignore", category=CkconfWarning), ExitStack() as stack:
        gc.freeze()  # or the collection after each trace walks the libraries and the model again
        stack.callback(gc.unfreeze)
        plain = _largest(session, Policy(), session.baseline, options)
        is_plain = trial.estimate is session.baseline
        own = plain if is_plain else _largest(session, trial.policy, trial.estimate, options)
    return replace(trial, largest=own, baseline_largest=plain)


def _search_options(session: Session, limits: Limits) -> dict[str, Any] | None:
    if not (room := limits.capacity() or limits.budget):
        return None
    both = replace(room, budget=limits.policy.validate.budget)
    return session.placement.keywords | both.keywords | {"progress": session.progress}


def _largest(session: Session, policy: Policy, estimate: Estimate, options: dict[str, Any]) -> Largest:
    job = session.job
    options = options | {"known": estimate if options["target"] == job.target else None}
    batch = _if_any(lambda: largest_batch(job.outline, job.sample_step(), policy, **options))
    found = Largest(batch=batch.size if batch else 0)
    if not isinstance(data := job.workload.data, TextData):
        return found
    if found.batch > data.settings.batch_size:  # about as many tokens fit in a few long sequences
        start = data.settings.seq_len * found.batch // data.settings.batch_size
        options |= {"start": start, "known": None}
    try:
        sequence = _if_any(lambda: _longest(session, data, policy, options))
    except CkconfError as error:  # a model may refuse some lengths
        session.terminal.notes([f"the longest sequence is unknown. {error}"])
        return found
    return replace(found, length=sequence.length if sequence else 0, sequence=sequence)


def _longest(session: Session, data: TextData, policy: Policy, options: dict[str, Any]) -> LongestSequence:
    job, options = session.job, {"start": data.settings.seq_len} | options
    if not isinstance(job.workload, GPTWorkload):
        return longest_sequence(
            job.outline,
            lambda length: job.step(data.at_length(length).sample()),
            policy,
            **options,
        )

    def estimate_at(length: int) -> Estimate:  # this model's table of positions grows with the length
        settings = replace(job.settings, data=replace(data.settings, seq_len=length))
        longer = Job(settings, job.ranks, session.request.launched_from)
        return longer.estimate(policy, card=options["target"])

    room = Room.of(options["budget"], options["reserve"], options["capacity"], options["world_size"])
    most = 2**24
    length, found = largest_fitting(
        estimate_at, room, options["start"], options["known"], most=most, tolerance=0.01, smallest="one token"
    )
    return LongestSequence(length=length, estimate=found, is_capped=length == most)


def _if_any(search: Callable[[], T]) -> T | None:
    try:
        return search()
    except BudgetError:
        return None
